"""Makes a callback that is given to the wrong framework name the right import.

Each mixin defines whatever one framework touches first. A callback takes those of the other two.
"""

from typing import Any, ClassVar, NoReturn

from memcallbacks.capture.objects import has_base
from memcallbacks.errors import UsageError

LIGHTNING, FASTAI, TRANSFORMERS = "Lightning", "fastai", "Hugging Face's Trainer"
_MODULES = {
    LIGHTNING: "memcallbacks",
    FASTAI: "memcallbacks.fastai",
    TRANSFORMERS: "memcallbacks.transformers",
}


def right_import(framework: str, name: str = "MemoryTrackerCallback") -> str:
    return f"For {framework}, use `from {_MODULES[framework]} import {name}`."


class _Refuses:
    """What the mixins share. These are class methods, as Lightning calls the hooks of a class as it is."""

    _framework: ClassVar[str]  # the one that the callback is for

    @classmethod
    def _refuse(cls, framework: str) -> NoReturn:
        names = ["MemoryBudget"] if has_base(cls, "MemoryBudget") else []
        raise UsageError(f"This {cls.__name__} is for {cls._framework}. {right_import(framework, *names)}")

    def on_train_begin(self, *positional: Any, **_: Any) -> Any:
        """Both have a hook of this name, and fastai 1 passes only keywords."""
        self._refuse(TRANSFORMERS if positional else FASTAI)


class RefusesLightning(_Refuses):
    @classmethod
    def setup(cls, *_: Any, **__: Any) -> NoReturn:
        cls._refuse(LIGHTNING)

    __getitem__ = setup  # what a Trainer does to a callback that is not in a list
    state_key, on_exception = "memory_tracker", None  # it reads these around its first hook


class RefusesFastai(_Refuses):
    # fastai 1 gives the learner to a class in `callback_fns`, and calls an instance there.
    _positional_error = f"Pass the options by keyword, as in trace='all'. {right_import(FASTAI)}"

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse(FASTAI)

    learn = property(fset=__call__)  # the first thing that fastai 2 sets


class RefusesTransformers(_Refuses):
    def on_init_end(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse(TRANSFORMERS)

    on_prediction_step = on_init_end  # the first hook of `evaluate`, after `add_callback`
