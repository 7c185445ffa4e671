"""What an object refers to, and by which names, found without running any code of the object's own."""

import gc
import logging
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from memcallbacks.capture.objects import (
    attribute_reader,
    attributes_of,
    is_a,
    is_built_in,
    module_of,
    namespace_of,
)
from memcallbacks.watchers.variables import known_caches, user_modules

Pairs = Iterable[tuple[Any, Any]]

CONTAINERS = (dict, list, tuple, deque, set, frozenset)
CACHED_FUNCTION: Any = type(lru_cache(len))
NAMED_ITEMS = 32  # a larger container is judged by a sample of this many

_OF_NO_INTEREST = (
    *(type(None), int, float, complex, range, ModuleType, CodeType, BuiltinFunctionType, property),
    *(GetSetDescriptorType, MemberDescriptorType, logging.Logger, nn.Parameter, torch.optim.Optimizer),
)
_PLAIN = frozenset(map(id, (*CONTAINERS, OrderedDict)))
_FARTHEST = 100_000  # only sequences can be sampled without passing over every item


def container_type(kind: type) -> Any:
    """The built-in container that `kind` is or derives from, whose own methods are safe to call."""
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def items_of(container: Any, base: Any, length: int, most: int = NAMED_ITEMS) -> list[tuple[Any, Any]]:
    """Keys and values: all of at `most` so many, or an even sample with its first and last."""
    if base in (list, tuple):
        places = range(length) if length <= most else _spread(length)
        return [(place, base.__getitem__(container, place)) for place in places]
    pairs = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    if length <= most:
        return list(pairs)
    sample = list(islice(pairs, 0, _FARTHEST, min(length, _FARTHEST) // NAMED_ITEMS))
    if base is dict or base is deque:
        newest = next(reversed(dict.values(container)) if base is dict else deque.__reversed__(container))
        sample[-1] = (None, newest)
    return sample


def _spread(length: int) -> list[int]:
    return [place * (length - 1) // (NAMED_ITEMS - 1) for place in range(NAMED_ITEMS)]


def referent_reader(kind: type, most: int = NAMED_ITEMS) -> Callable[[Any], Pairs] | None:
    """A function from an instance to its values, each with its name or None. None to skip the type."""
    if issubclass(kind, _OF_NO_INTEREST) or module_of(kind).startswith("memcallbacks."):
        return None
    if issubclass(kind, type):
        return _class_attributes
    attributes, is_module, is_users = attribute_reader(kind), issubclass(kind, nn.Module), _is_users(kind)
    # These keep their values in C, as `partial` and `lru_cache` do.
    if is_built_in(kind) or issubclass(kind, BaseException) or module_of(kind) == "functools":
        attributes = None

    def read(instance: Any) -> Pairs:
        if attributes is None:
            return [(None, each) for each in gc.get_referents(instance)[:most]]
        pairs = attributes(instance)
        if is_module:
            registered = [value for name, value in pairs if name in ("_modules", "_buffers")]
            pairs = [pair for pair in pairs if pair[0] not in ("_modules", "_buffers", "_parameters")]
            pairs += [pair for d in registered if issubclass(type(d), dict) for pair in dict.items(d)]
        return [*pairs, ("__class__", kind)] if is_users else pairs

    return read


def _is_users(kind: type) -> bool:
    return module_of(kind) in user_modules(len(sys.modules))


def _class_attributes(kind: type) -> Pairs:
    """Those of a class of the user's. Of a library's, only the caches."""
    is_users = _is_users(kind)
    if not is_users and not any(module_of(kind) == module for module, _ in known_caches):
        return ()
    return [
        (name, value)
        for name, value in list(namespace_of(kind).items())
        if type(value) is CACHED_FUNCTION
        or (not str(name).startswith("__") and (is_users or container_type(type(value))))
    ]


def variables_among(pairs: Pairs) -> list[tuple[str, Any]]:
    """A namespace's variables, without those of Python's own or of pytest's."""
    return [(key, value) for key, value in pairs if type(key) is str and not key.startswith(("__", "@", "."))]


def may_hold(value: Any) -> bool:
    """False for an empty container, and for whatever the collector knows to refer to nothing of interest."""
    return gc.is_tracked(value) and (id(type(value)) not in _PLAIN or len(value) > 0)


def is_namespace(container: Any) -> bool:
    """Whether it is a module's globals, to which frames and functions refer."""
    return type(container) is dict and "__builtins__" in container


def owner_of(array: np.ndarray) -> Any:
    """The array or the tensor that an array is a view of, or else whatever has its memory."""
    owner: Any = array
    while is_a(owner, np.ndarray) and (base := np.ndarray.base.__get__(owner)) is not None:  # type: ignore[attr-defined]
        owner = base
    return owner


def cache_name(function: Any) -> str | None:
    """What a function with an `lru_cache` is called, with its class."""
    name = dict(attributes_of(function)).get("__qualname__")
    return name.rpartition("<locals>.")[2] if type(name) is str else None


def function_scope(function: FunctionType) -> str:
    return f"kept by {function.__qualname__.replace('.<locals>', '')}()"


def module_path(name: str) -> str:
    """`self.layers[3]` for the module `layers.3`."""
    return "self" + "".join(map(step_to, name.split(".")))


def step_to(name: Any) -> str:
    if type(name) is not str or name in ("", "__class__"):
        return ""
    return f"[{name}]" if name.isdecimal() else f".{name}"


def subscript(key: Any) -> str:
    return f"[{key!r}]" if type(key) is int or (type(key) is str and len(key) < 60) else f"[<{id(key):x}>]"


def function_variables(function: FunctionType) -> Pairs:
    """What a function keeps from one call to the next: its closure, its defaults and its attributes."""
    code, defaults = function.__code__, function.__defaults__ or ()
    pairs = list(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            pairs.append((name, cell.cell_contents))
    return [*pairs, *(function.__kwdefaults__ or {}).items(), *vars(function).items()]
