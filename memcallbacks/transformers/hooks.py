"""The hooks that a Trainer lacks: for the start of an evaluation, an exception, and an entry of its log.

A callback is not even given its Trainer, so these wrap methods of the class. They only pass the call on
for a Trainer that has no callback of ours.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from transformers import Trainer, modelcard

from memcallbacks.capture.patch import intercept
from memcallbacks.options import Stage
from memcallbacks.transformers.budget import around_training
from memcallbacks.transformers.callback import MemoryTrackerCallback, ours_in
from memcallbacks.transformers.fit import start_tracker
from memcallbacks.transformers.loggers import without_ours

Method = Callable[..., Any]

# A subclass may replace a public method or its loop, and `auto_find_batch_size` catches errors between them.
_STAGES: dict[str, Stage] = {
    "train": "train",
    "_inner_training_loop": "train",
    "evaluate": "val",
    "predict": "predict",
}


def install() -> None:
    for name, stage in _STAGES.items():
        if hasattr(Trainer, name):
            intercept(Trainer, name, partial(_around_stage, stage))
    # Being the outer one, it overrides `training_step` first, so the planner's passes are no tracked steps.
    intercept(Trainer, "train", around_training)
    intercept(Trainer, "evaluation_loop", _around_evaluation_loop)
    intercept(Trainer, "log", _around_log)
    intercept(Trainer, "__init__", _around_init)
    # A model card would show our metrics as results of the evaluation.
    intercept(modelcard, "parse_log_history", _around_parse)


def _around_stage(stage: Stage, method: Method, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for callback in ours_in(trainer):
            stack.enter_context(callback._following(trainer, stage))
        return method(trainer, *args, **kwargs)


def _around_evaluation_loop(method: Method, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    description = args[1] if len(args) > 1 else kwargs.get("description")
    return _around_stage(
        "predict" if description == "Prediction" else "val", method, trainer, *args, **kwargs
    )


def _around_log(method: Method, trainer: Trainer, /, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Add our metrics to an entry. `evaluate` and `train` return `logs`, so it gets all changes but ours."""
    ours: dict[str, float] = {}
    for callback in reversed(ours_in(trainer)):  # the first has the exact peaks
        ours |= callback._metrics_for(trainer, logs)
    if not ours:
        return method(trainer, logs, *args, **kwargs)
    entry = {**logs, **ours}
    try:
        return method(trainer, entry, *args, **kwargs)
    finally:
        logs.clear()
        logs.update((key, value) for key, value in entry.items() if key not in ours)


def _around_init(method: Method, trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
    """Report a model that does not fit. The constructor moves it before it looks at the callbacks."""
    try:
        method(trainer, *args, **kwargs)
    except Exception as error:
        with suppress(Exception):  # the arguments may be what is wrong
            given = inspect.signature(method).bind(trainer, *args, **kwargs).arguments
            for entry in given.get("callbacks") or ():
                is_our_class = isinstance(entry, type) and issubclass(entry, MemoryTrackerCallback)
                if isinstance(callback := entry() if is_our_class else entry, MemoryTrackerCallback):
                    start = partial(start_tracker, callback._tracker, trainer.args, given.get("model"))
                    callback._tracker.set_up_failed(error, start)
        raise


def _around_parse(parse: Method, log_history: list[dict[str, Any]]) -> Any:
    return parse(list(map(without_ours, log_history)))
