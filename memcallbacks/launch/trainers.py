"""Gives each trainer its callback for the length of a call, so that the script's later exports lack it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook

from memcallbacks.capture.objects import has_base
from memcallbacks.capture.patch import intercept
from memcallbacks.errors import warn
from memcallbacks.launch.exits import EnoughSteps


@contextmanager
def _listed(callbacks: Callable[[], list[Any]], ours: Any) -> Iterator[None]:
    callbacks().insert(0, ours)
    try:
        yield
    finally:  # the trainer may have a new list by now
        callbacks()[:] = [each for each in callbacks() if each is not ours]


@contextmanager
def _added(trainer: Any, ours: Any) -> Iterator[None]:
    trainer.add_callback(ours)
    try:
        yield
    finally:
        trainer.remove_callback(ours)


class _Framework(NamedTuple):
    """A trainer's class, its methods that run a model, our module for it, and its callbacks."""

    trainer: str
    methods: tuple[str, ...]
    adapter: str
    callbacks: Callable[[Any], Any]
    attach: Callable[[Any, Any], AbstractContextManager[Any]]


_LIGHTNING = _Framework(
    "Trainer",
    ("fit", "validate", "test", "predict"),
    "lightning",
    lambda trainer: trainer.callbacks,
    lambda trainer, ours: _listed(lambda: trainer.callbacks, ours),
)
FRAMEWORKS = {
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
    "transformers.trainer": _Framework(
        "Trainer",
        ("train", "evaluate", "predict"),
        "transformers",
        lambda trainer: trainer.callback_handler.callbacks,
        _added,
    ),
    "fastai.learner": _Framework(
        "Learner",
        ("fit", "validate", "get_preds"),
        "fastai",
        lambda learn: learn.cbs,
        lambda learn, ours: learn.added_cbs([ours]),
    ),
    "fastai.basic_train": _Framework(
        "Learner",
        ("fit",),
        "fastai",
        lambda learn: [getattr(each, "func", each) for each in learn.callback_fns],
        lambda learn, ours: _listed(lambda: learn.callback_fns, ours),
    ),
}


def follow_trainers(callback_of: Callable[[Any], Any]) -> None:
    """`callback_of` is given the class of a framework's callback. It returns the one to add, or None."""

    def around_call(
        framework: _Framework, call: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with ExitStack() as stack:
            try:
                ours = callback_of(import_module(f"memcallbacks.{framework.adapter}").MemoryTrackerCallback)
                if ours is not None and not any(map(_is_ours, framework.callbacks(trainer))):
                    stack.enter_context(framework.attach(trainer, ours))
            except Exception as error:
                warn(f"{type(trainer).__name__} did not take our callback ({error!r}). Training goes on.")
            return call(trainer, *args, **kwargs)

    def follow(framework: _Framework, module: ModuleType) -> None:
        for name in framework.methods:
            intercept(getattr(module, framework.trainer), name, partial(around_call, framework))

    for name, framework in FRAMEWORKS.items():
        register_post_import_hook(partial(follow, framework), name)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        register_post_import_hook(_end_loggers_well, f"{package}.trainer.call")


def _is_ours(callback: Any) -> bool:
    kind = callback if isinstance(callback, type) else type(callback)
    return has_base(kind, "memcallbacks.tracking.adapter.Adapter")


def _end_loggers_well(module: ModuleType) -> None:
    """Lightning would mark a fit that we stop as failed, and save the checkpoint that is meant for errors."""

    def around(interrupt: Callable[..., None], trainer: Any, exception: BaseException) -> None:
        if not isinstance(exception, EnoughSteps):
            return interrupt(trainer, exception)
        for logger in trainer.loggers:
            logger.finalize("success")

    if hasattr(module, "_interrupt"):  # since Lightning 2.3
        intercept(module, "_interrupt", around)
