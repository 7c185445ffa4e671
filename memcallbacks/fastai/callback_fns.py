"""Gives fastai 2's `Learner`, and the functions that make one, fastai 1's `callback_fns=`."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType, ModuleType
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L
from wrapt import register_post_import_hook

from memcallbacks.capture.patch import intercept
from memcallbacks.errors import UsageError


def install() -> None:
    """Patch `Learner` now, and the vision factories once they are imported, which loads torchvision."""
    intercept(Learner, "__init__", _around_init)
    register_post_import_hook(_patch_vision, "fastai.vision.learner")


def _around_init(
    init: Callable[..., None], learn: Learner, /, *args: Any, callback_fns: Any = None, **kwargs: Any
) -> None:
    init(learn, *args, **kwargs)
    _add(callback_fns, learn)


def _patch_vision(module: ModuleType) -> None:
    """The other factories pass unknown keywords on to `Learner`. These two give them to the model."""
    for factory in (module.vision_learner, module.unet_learner):
        _intercept_in_place(factory, _around_factory)


def _around_factory(
    make: Callable[..., Learner], /, *args: Any, callback_fns: Any = None, **kwargs: Any
) -> Learner:
    learn = make(*args, **kwargs)
    _add(callback_fns, learn)
    return learn


def _intercept_in_place(function: FunctionType, around: Callable[..., Any]) -> None:
    """Calls of `function(...)` become `around(original, ...)`, under every name that it was imported by."""
    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    vars(original).update(vars(function))
    function.__code__, function.__defaults__ = _pass_on.__code__, None
    function.__kwdefaults__ = {"_to": partial(around, original)}
    update_wrapper(function, original, assigned=())  # so that its signature and source are still fastai's


def _pass_on(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)  # this runs with fastai's globals, so it can name none of ours


def _add(entries: Any, learn: Learner) -> None:
    for entry in L(entries):
        callback = _made_by(entry, learn)
        learn.add_cb(callback)
        callback("after_create")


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
            "For ours, use `from memcallbacks.fastai import MemoryTrackerCallback`."
        )
    return callback
