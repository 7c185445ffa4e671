"""Notes what Python objects hold, so that they can hold the same again for the length of a replay."""

import ctypes
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from operator import eq, is_
from types import BuiltinMethodType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from memcallbacks.capture.objects import bases_of, cached_by_class, has_base, module_of, namespace_of
from memcallbacks.planning.recompute.tensors import unobserved

_MAX_DEPTH = 5
_MAX_ITEMS = 1024  # a longer container is noted, but not searched
_MAX_ARRAY_BYTES = 1 << 16
_MT19937_BYTES = 625 * 4  # its key and its position
_CONSTANTS = {str, int, float, bool, type(None)}
_CONTAINERS = {dict, OrderedDict, list, set}
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "memcallbacks"}
_THREADING = {"_thread", "threading", "queue"}


def _same_items(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class _Access(NamedTuple):
    """How to read and write what one kind of object holds."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    same: Callable[[Any, Any], bool] = _same_items


def _mapping(base: Any) -> _Access:
    def write(mapping: dict, items: tuple) -> None:
        keys, values = items[: len(items) // 2], items[len(items) // 2 :]
        if not _same_items(keys, tuple(base.keys(mapping))):
            base.clear(mapping)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)

    return _Access(lambda mapping: (*base.keys(mapping), *base.values(mapping)), write)


def _collection(base: Any, fill: Callable[[Any, tuple], None]) -> _Access:
    def write(collection: Any, items: tuple) -> None:
        base.clear(collection)
        fill(collection, items)

    return _Access(lambda collection: tuple(base.__iter__(collection)), write)


def _fixed(read: Callable[[Any], tuple]) -> _Access:
    """For what cannot change itself, but leads to what can."""
    return _Access(read, lambda value, held: None)


def _slot(slot: Any) -> _Access:
    def read(instance: Any) -> tuple:
        with suppress(AttributeError):
            return (slot.__get__(instance),)
        return ()

    return _Access(
        read, lambda instance, held: slot.__set__(instance, *held) if held else slot.__delete__(instance)
    )


def _read_generator(generator: torch.Generator) -> bytes:
    with unobserved():  # as bytes, the state stays out of the allocator that is being budgeted
        return generator.get_state().numpy().tobytes()


def _write_generator(generator: torch.Generator, state: bytes) -> None:
    with unobserved():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same_state(first[key], second[key]) for key in first)
    return first.tobytes() == second.tobytes() if isinstance(first, np.ndarray) else first == second


class _LegacyStates:
    """Reads a `RandomState`. That takes 50 us, so the last answer is reused while it has not moved."""

    def __init__(self) -> None:
        self._last: tuple[Any, bytes, Any] = (None, b"", None)

    def read(self, generator: Any) -> Any:
        bits = generator._bit_generator
        if type(bits) is not np.random.MT19937:
            return generator.get_state(legacy=False)
        memory = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        last, last_memory, state = self._last
        if last is not generator or last_memory != memory or state["has_gauss"]:  # that is drawn in place
            state = generator.get_state(legacy=False)
            self._last = generator, memory, state
        return state

    def write(self, generator: np.random.RandomState, state: Any) -> None:
        self._last = None, b"", None
        generator.set_state(state)


def _read_array(array: np.ndarray) -> np.ndarray | None:
    return array.copy() if array.nbytes <= _MAX_ARRAY_BYTES and array.flags.writeable else None


_LEGACY = _LegacyStates()
_GENERATORS: dict[type, _Access] = {
    torch.Generator: _Access(_read_generator, _write_generator, eq),
    random.Random: _Access(random.Random.getstate, random.Random.setstate, eq),
    np.random.RandomState: _Access(_LEGACY.read, _LEGACY.write, _same_state),
    np.random.Generator: _Access(
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
        _same_state,
    ),
}
_BUILT_IN: dict[type, _Access] = {
    OrderedDict: _mapping(OrderedDict),
    dict: _mapping(dict),
    list: _collection(list, list.extend),
    set: _collection(set, set.update),
    deque: _collection(deque, deque.extend),
    tuple: _fixed(lambda items: tuple(tuple.__iter__(items))),
    partial: _fixed(lambda call: (call.func, call.args, call.keywords)),
    **dict.fromkeys((MethodType, BuiltinMethodType), _fixed(lambda method: (method.__self__,))),
    np.ndarray: _Access(_read_array, np.copyto, _same_state),
    **_GENERATORS,
}


def _read_together(containers: list[Any]) -> list[Any]:
    """The items of many containers in one list. An object for each would set off full garbage collections."""
    items: list[Any] = []
    for container in filter(None, containers):  # most of a module's are empty
        items += (_NEXT, container, *container)
        if isinstance(container, dict):
            items += container.values()
    return items


def _write_together(containers: list[Any], items: list[Any]) -> None:
    starts = [place for place, item in enumerate(items) if item is _NEXT]
    held = {id(items[start + 1]): items[start + 2 : end] for start, end in pairwise([*starts, len(items)])}
    _put_back([(each, _BUILT_IN[type(each)], held.get(id(each), ())) for each in containers])


_NEXT = "next container"  # it is told by its identity, and as a constant it is not searched
_TOGETHER = _Access(_read_together, _write_together)


@cached_by_class
def _ways_into(kind: type) -> tuple[tuple[_Access, ...], bool]:
    """How to reach what instances hold, and whether their `__dict__` is to be searched as well."""
    bases = bases_of(kind)
    built_in = [_BUILT_IN[base] for base in bases if base in _BUILT_IN][:1]
    is_library = module_of(kind).partition(".")[0] in {"", *_LIBRARIES}
    if is_library and not has_base(kind, "SimpleNamespace", "argparse.Namespace", "UserDict", "UserList"):
        return tuple(built_in), False
    if issubclass(kind, nn.Module | type) or has_base(kind, "Trainer", "Learner", "Enum"):
        return (), False
    members = (
        member for space in map(namespace_of, bases) if "__slots__" in space for member in space.values()
    )
    slots = [_slot(member) for member in members if type(member) is MemberDescriptorType]
    return (*built_in, *slots), bool(kind.__dictoffset__)


class Snapshot:
    """What some values hold now, and what that holds in turn. Tensors are listed, but not copied.

    It does not enter functions, modules, a library's own objects, or objects that threads share.
    """

    def __init__(self, values: Collection[Any] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self._held: list[tuple[Any, _Access, Any]] = []
        self._seen: set[int] = set()
        self.add(values)

    def add(self, values: Collection[Any]) -> None:
        for depth in range(_MAX_DEPTH, -1, -1):
            containers: list[Any] = []
            inner: list[Any] = []
            level = [value for value in values if type(value) not in _CONSTANTS]
            for value in level:  # the list grows as we go
                kind = type(value)
                if kind in _CONTAINERS and not value:
                    containers.append(value)
                elif id(value) in self._seen:
                    continue
                elif issubclass(kind, torch.Tensor):
                    self._seen.add(id(value))
                    self.tensors.append(value)
                elif depth and kind in _CONTAINERS and len(value) <= _MAX_ITEMS:
                    self._seen.add(id(value))
                    containers.append(value)
                elif depth:
                    self._enter(value, level, inner)
            if containers:
                self._held.append((containers, _TOGETHER, items := _read_together(containers)))
                inner += items
            if not (values := inner):
                return

    def _enter(self, value: Any, level: list[Any], inner: list[Any]) -> None:
        """Note an object. Its attributes join its own level of the search, and its items the next."""
        kind: type = type(value)
        accesses, has_attributes = _ways_into(kind)
        if has_attributes:
            attributes = object.__getattribute__(value, "__dict__")
            if any(type(each).__module__ in _THREADING for each in tuple(attributes.values())):
                return
            level.append(attributes)
        for access in accesses:
            self._seen.add(id(value))
            held = access.read(value)
            self._held.append((value, access, held))
            if access.same is _same_items and len(held) <= _MAX_ITEMS:
                inner += held

    def pretend(self, mapping: dict, contents: dict) -> None:
        """Note other contents for a dict than it has. This must come before it is added."""
        self._seen.add(id(mapping))
        (access,), _ = _ways_into(OrderedDict if isinstance(mapping, OrderedDict) else dict)
        self._held.append((mapping, access, (*contents, *contents.values())))

    def generators(self) -> list[Any]:
        return [value for value, access, _ in self._held if access in _GENERATORS.values()]

    def restore(self) -> None:
        _put_back(self._held)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put all back for the length of the block. What the block itself changes is thrown away."""
        present = []
        try:
            for value, access, held in self._held:
                present.append((value, access, now := access.read(value)))
                if not access.same(now, held):
                    access.write(value, held)
            yield
        finally:
            _put_back(present[::-1])


def _put_back(noted: list[tuple[Any, _Access, Any]]) -> None:
    for value, access, held in noted:
        if not access.same(access.read(value), held):
            access.write(value, held)
