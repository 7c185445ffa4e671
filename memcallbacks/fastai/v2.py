"""The callbacks for fastai 2."""

import inspect
from collections.abc import Callable
from functools import partialmethod, wraps
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner, Recorder
from fastcore.foundation import L

from memcallbacks.capture.patch import intercept
from memcallbacks.errors import UsageError
from memcallbacks.fastai.base import NAME, BaseCallback, trained_by
from memcallbacks.fastai.loggers import log_dir
from memcallbacks.fastai.table import Table
from memcallbacks.fastai.v2_fit import FollowedFit


class MemoryTrackerCallback(BaseCallback, Callback):
    __doc__ = BaseCallback.__doc__

    name = NAME
    order = Recorder.order + 0.5  # after it makes the headings, and before anything reads them
    _followed: FollowedFit | None = None
    _table: Table | None = None
    _not_pickled = (*BaseCallback._not_pickled, "_followed", "_table")

    def before_fit(self) -> None:
        learn, self._table = self.learn, None
        if self is not _measuring(learn):
            return
        setattr(learn, NAME, self)  # removing the other one took this attribute along
        if self._followed and self._followed.learn is not learn:
            self._followed.close()
        with self._tracker.catch_faults():
            self._table = table = Table(self._tracker.options, learn.model)
            # Monitors assert that their column exists, even where they do not run.
            if recorder := getattr(learn, "recorder", None):
                names = list(recorder.metric_names)
                position = len(names) - bool(recorder.add_time)
                recorder.metric_names = L(names[:position] + table.names + names[position:])
            if not hasattr(learn, "lr_finder") and not (self._followed and self._followed.is_open):
                self._followed = FollowedFit(learn, self._tracker, table, evaluations=not self._is_loaded)

    def before_train(self) -> None:
        if self._followed and self._followed.is_open:
            self._is_loaded = False  # a loaded learner that trains is no longer only for inference

    def after_epoch(self) -> None:
        """`validate()` returns the table's row, so we add nothing to it: our columns' monitors sit it out."""
        if self._table and not (self._followed and self._followed.fills_table):
            for callback in self.learn.cbs:
                if vars(callback).get("monitor") in self._table.names:
                    callback.run = False  # fastai resets it in `after_fit`


class PeakMemMetric(MemoryTrackerCallback):
    """`MemoryTrackerCallback` with operator tracing off: the table's columns and the steps, at least cost."""

    __init__ = partialmethod(BaseCallback.__init__, trace="none")  # type: ignore[assignment]


def _measuring(learn: Learner) -> MemoryTrackerCallback | None:
    """The one callback of ours that measures: the last, as `fit(cbs=...)` comes after the learner's own."""
    return next((cb for cb in reversed(learn.cbs) if isinstance(cb, MemoryTrackerCallback)), None)


def _around_event(fire: Callable[[Learner, str], None], learn: Learner, event_name: str) -> None:
    """Report a model that does not fit. fastai moves it in `before_fit`, before our callback's turn."""
    try:
        fire(learn, event_name)
    except Exception as error:
        if event_name == "before_fit" and (ours := _measuring(learn)) and not ours._is_loaded:
            tracker = ours._tracker
            tracker.set_up_failed(
                error, lambda: tracker.ensure_started(*trained_by(learn), str(learn.path), log_dir(learn))
            )
        raise


intercept(Learner, "_call_one", _around_event)


def enable_callback_fns() -> None:
    """Let fastai 2's `Learner` take fastai 1's `callback_fns=`. Calling this again does nothing.

    Each entry is a callback, or a class or function that makes one. It is called once, as the learner is
    made, and is given the learner if it needs an argument. `tabular_learner`, `collab_learner` and the text
    learners pass the keyword on. `vision_learner` and `unet_learner` do not: give them `cbs=`.
    """
    original = Learner.__init__
    if hasattr(original, "takes_callback_fns"):
        return

    @wraps(original)
    def __init__(self: Learner, *args: Any, callback_fns: Any = None, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for entry in L(callback_fns):
            callback = _made_by(entry, self)
            self.add_cb(callback)
            callback("after_create")

    __init__.takes_callback_fns = True  # type: ignore[attr-defined]
    Learner.__init__ = __init__


def _made_by(entry: Any, learn: Learner) -> Callback:
    callback = entry
    if callable(entry) and not isinstance(entry, Callback):
        needs_learner = any(
            parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            for parameter in inspect.signature(entry).parameters.values()
        )
        callback = entry(learn) if needs_learner else entry()
    if not isinstance(callback, Callback):
        raise UsageError(
            f"`callback_fns` got {entry!r}. Pass fastai 2 callbacks, or classes or functions that make them. "
            "Ours come from memcallbacks.fastai."
        )
    return callback
