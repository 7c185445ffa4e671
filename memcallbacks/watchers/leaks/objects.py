"""What an object refers to, and by which names, found without running any code of the object's own."""

import gc
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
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

import torch
from torch import nn

from memcallbacks.watchers.variables import user_modules

Pairs = Iterable[tuple[Any, Any]]

CONTAINERS = (dict, list, tuple, deque, set, frozenset)
NAMED_ITEMS = 32  # a larger container is judged by a sample of this many

_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)
_OF_NO_INTEREST = (
    *(type(None), int, float, complex, range, ModuleType, CodeType, BuiltinFunctionType, property),
    *(*_DESCRIPTORS, logging.Logger, nn.Parameter, torch.optim.Optimizer),
)
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built in
_FARTHEST = 100_000  # only sequences can be sampled without passing over every item


def container_type(kind: type) -> Any:
    """The built-in container that `kind` is or derives from, whose own methods are safe to call."""
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def items_of(container: Any, base: Any, length: int) -> list[tuple[Any, Any]]:
    """Keys and values: all of a small container, or an even sample with its first and last."""
    if base in (list, tuple):
        places = range(length) if length <= NAMED_ITEMS else _spread(length)
        return [(place, base.__getitem__(container, place)) for place in places]
    pairs = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    if length <= NAMED_ITEMS:
        return list(pairs)
    sample = list(islice(pairs, 0, _FARTHEST, min(length, _FARTHEST) // NAMED_ITEMS))
    if base is dict or base is deque:
        newest = next(reversed(dict.values(container)) if base is dict else deque.__reversed__(container))
        sample[-1] = (None, newest)
    return sample


def _spread(length: int) -> list[int]:
    return [place * (length - 1) // (NAMED_ITEMS - 1) for place in range(NAMED_ITEMS)]


def attribute_reader(kind: type) -> Callable[[Any], Pairs] | None:
    """A function from an instance to its values, each with its name or None. None to skip the type."""
    if issubclass(kind, _OF_NO_INTEREST) or str(vars(kind).get("__module__")).startswith("memcallbacks."):
        return None
    if issubclass(kind, type):
        return _class_attributes
    classes = [vars(base) for base in kind.__mro__]
    own = [each["__dict__"] for each in classes if "__dict__" in each]
    namespace = next((each for each in own if type(each) in _DESCRIPTORS), None)
    members = (pair for each in classes if "__slots__" in each for pair in each.items())
    slots = [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType]
    is_module, is_users = issubclass(kind, nn.Module), _is_users(kind)
    is_opaque = namespace is None and not slots
    is_opaque |= not kind.__flags__ & _HEAP_TYPE or issubclass(kind, BaseException)
    is_opaque |= vars(kind).get("__module__") == "functools"  # partial and lru_cache keep their values in C

    def read(instance: Any) -> Pairs:
        if is_opaque:
            return [(None, each) for each in gc.get_referents(instance)[:NAMED_ITEMS]]
        pairs = [] if namespace is None else list(dict.items(namespace.__get__(instance)))
        if is_module:
            registered = [value for name, value in pairs if name in ("_modules", "_buffers")]
            pairs = [pair for pair in pairs if pair[0] not in ("_modules", "_buffers", "_parameters")]
            pairs += [pair for d in registered if issubclass(type(d), dict) for pair in dict.items(d)]
        for name, slot in slots:
            with suppress(AttributeError):
                pairs.append((name, slot.__get__(instance)))
        return [*pairs, ("__class__", kind)] if is_users else pairs

    return read


def _is_users(kind: type) -> bool:
    return vars(kind).get("__module__") in user_modules(len(sys.modules))


def _class_attributes(kind: type) -> Pairs:
    pairs = vars(kind).items() if _is_users(kind) else ()
    return [pair for pair in pairs if not str(pair[0]).startswith("__")]


def function_variables(function: FunctionType) -> Pairs:
    """What a function keeps from one call to the next: its closure, its defaults and its attributes."""
    code, defaults = function.__code__, function.__defaults__ or ()
    pairs = list(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            pairs.append((name, cell.cell_contents))
    return [*pairs, *(function.__kwdefaults__ or {}).items(), *vars(function).items()]
