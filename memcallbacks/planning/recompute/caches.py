"""Turns off the key and value cache of Hugging Face models in training, as their own checkpointing does."""

import inspect
import threading
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NoReturn

from torch import nn

from memcallbacks.capture.objects import cached_by_class, has_base
from memcallbacks.errors import PlanError

_NAMES = ("cache", "past_key_values")  # before and after transformers renamed it


class _Thread(threading.local):
    """Whether this thread is in a Hugging Face model, and whether its caller asked for the cache."""

    asked: bool | None = None


_thread = _Thread()


class _CacheIsOff(PlanError, AttributeError):
    """An `AttributeError` too, as libraries look through a model's outputs with `hasattr`."""


class NoCache:
    """Is returned in place of the cache. `None` would be taken for an empty one, and change the result."""

    def refuse(self, *_: object) -> NoReturn:
        raise _CacheIsOff(
            "This step uses the cache that the model returned, but a plan turns the cache off in training. "
            "Pass use_cache=True in the call whose cache you need, when planning too."
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = refuse


def has_cache(arguments: Iterable[object]) -> bool:
    return any(_is_cache(kind) for kind in {*map(type, arguments)})


@cached_by_class
def _is_cache(kind: type) -> bool:
    return has_base(kind, "transformers.cache_utils.Cache")


def cache_parameters(module: nn.Module) -> tuple[str, ...]:
    """The parameters of `forward`, for a Hugging Face model that can keep a cache. Otherwise none."""
    kind: type = type(module)
    return _cache_parameters(kind)


@cached_by_class
def _cache_parameters(kind: Any) -> tuple[str, ...]:
    if not has_base(kind, "PreTrainedModel"):
        return ()
    names = tuple(inspect.signature(kind.forward).parameters)[1:]
    return names if "use_cache" in names or any(name in names for name in _NAMES) else ()


def call_without_cache(run: Callable[[tuple, dict], Any], model: nn.Module, args: tuple, kwargs: dict) -> Any:
    """Call a Hugging Face model. Only the innermost one knows whether a cache would be made."""
    given = dict(zip(cache_parameters(model), args, strict=False)) | kwargs
    for value in given.values():
        if type(value) is NoCache:
            value.refuse()
    outer = _thread.asked
    # An outer model may hand its configuration's default to an inner one as an argument.
    _thread.asked = given.get("use_cache") is True if outer is None else outer
    try:
        is_positional = "use_cache" in given and "use_cache" not in kwargs
        if _thread.asked or is_positional or not _is_needless(model, given):
            return run(args, kwargs)
        output: Any = run(args, kwargs | {"use_cache": False})
    finally:
        _thread.asked = outer
    names = [field.name for field in fields(output) if field.name in _NAMES] if is_dataclass(output) else []
    return replace(output, **{names[0]: NoCache()}) if names else output  # type: ignore[type-var]


def _is_needless(model: nn.Module, given: dict[str, Any]) -> bool:
    """Whether this call would make a cache, and gives the same results without one."""

    def setting(name: str) -> Any:
        return getattr(model.config, name, None) if given.get(name) is None else given[name]

    return bool(
        model.training
        and setting("use_cache")
        and setting("return_dict") is not False  # the items of a tuple would move up
        and not any(given.get(name) is not None for name in _NAMES)
        and given.get("encoder_hidden_states") is None  # T5 rounds differently without its cache
        # Without a cache and a mask, positions that start again are taken for packed sequences.
        and (given.get("position_ids") is None or given.get("attention_mask") is not None)
        and _has_causal_attention(model)
    )


def _has_causal_attention(module: nn.Module) -> bool:
    """Whether a model has such layers of its own. An encoder has none, and makes no cache."""
    own = (child for child in module.children() if not cache_parameters(child))
    return any(vars(child).get("is_causal") or _has_causal_attention(child) for child in own)
