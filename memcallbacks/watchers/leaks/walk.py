"""One bounded walk from the user's variables, which sums up what each container and each named tensor holds.

It is no scan of the heap: it goes breadth first, samples large containers, and stops at its budget.
"""

import gc
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from memcallbacks.capture.objects import has_base
from memcallbacks.capture.tensors.blocks import is_allocated
from memcallbacks.capture.tensors.storages import parts_of
from memcallbacks.capture.torch_private import device_name, node_of
from memcallbacks.events.decoder import StorageRow
from memcallbacks.store.notes import Form
from memcallbacks.store.notes.holding import LRU_CACHE
from memcallbacks.units import MIB
from memcallbacks.watchers import variables
from memcallbacks.watchers.heap import objects
from memcallbacks.watchers.heap.cycles import CYCLE as CYCLE
from memcallbacks.watchers.heap.cycles import garbage, tensors_among
from memcallbacks.watchers.leaks.graphs import StepMarks

_NUMBER_BYTES = 32  # with the pointer to it
_LONG_TEXT = 256
_FEW_ITEMS = 8  # a list this short may be one running total per loss
_LEAST_IN_LIBRARY = MIB  # a trainer's own records are not the user's concern
_CHAIN = 3  # one step's graph may straddle two


@dataclass(slots=True, eq=False)
class VariableSize:
    """What one variable holds at one time, in plain numbers."""

    name: str
    scope: str
    form: Form
    extent: int  # a container's length, the steps in a graph, or a tensor's bytes
    parent: "VariableSize | None" = None
    is_bounded: bool = False
    is_cut: bool = False  # a graph that is too long to follow to its end
    is_metric: bool = False
    is_foreign: bool = False  # has memory that torch's allocator did not hand out
    tensors: float = 0
    graphs: float = 0
    tensor_bytes: float = 0
    host_bytes: float = 0
    identity: Any = None  # a container's first item, a graph's last node, or the shape of a tensor's rows
    oldest: "weakref.ref[Any] | None" = None
    device: str | None = None
    view_bytes: int | None = None
    storage_bytes: int | None = None
    origin: StorageRow | None = None
    weights: dict[Any, float] = field(default_factory=dict)

    def added_bytes(self, key: Any, size: int, weight: float) -> float:
        """What a block adds. A sampled one stands for `weight` like it, unless items share it."""
        before = self.weights.get(key)
        self.weights[key] = weight if before is None else 1
        return size * (self.weights[key] - (before or 0))


@dataclass(slots=True)
class _Path:
    """How the walk came to a value. `name` is None below a sampled container."""

    name: str | None
    scope: str
    held: VariableSize | None = None  # the nearest container
    weight: float = 1
    is_metric: bool = False


class VariableWalk:
    """One walk. `made` has the storages that the step just traced left behind, by device and address."""

    def __init__(
        self,
        modules: Iterable[tuple[str, nn.Module]],
        budget: int,
        marks: StepMarks,
        made: Mapping[tuple[str, int], StorageRow],
        with_garbage: bool = False,
    ) -> None:
        self.sizes: dict[tuple[str, str], VariableSize] = {}
        self.scopes = {""}
        self.work = 0
        self._marks, self._made = marks, made
        self._visits: dict[int, Callable[[Any, _Path], None] | None] = {}
        self._waiting: deque[tuple[Callable[[Any, _Path], None], Any, _Path]] = deque()
        self._seen: set[int] = set()
        try:
            with torch._C.DisableTorchFunction():
                if with_garbage:
                    self._add_garbage()
                self._walk(modules, budget)
        finally:
            self._waiting.clear()
            self._visits.clear()  # its methods would tie us into a cycle
        for held in self.sizes.values():
            held.weights.clear()
        self.sizes = {key: each for key, each in self.sizes.items() if each.tensors or each.host_bytes}

    def _walk(self, modules: Iterable[tuple[str, nn.Module]], budget: int) -> None:
        for name, module in modules:
            self._follow([(None, module)], _Path(objects.module_path(name), ""))
        frames = variables.running_frames()
        self._walk_from([*variables.user_scopes(frames), *variables.cache_scopes()], budget)
        users = len(self.sizes)
        self._walk_from(variables.library_locals(frames), budget // 4)
        for key, held in list(self.sizes.items())[users:]:
            if held.tensor_bytes + held.host_bytes < _LEAST_IN_LIBRARY:
                del self.sizes[key]

    def _walk_from(self, scopes: Iterable[variables.Scope], budget: int) -> None:
        for title, names in scopes:
            self.scopes.add(title)
            self._follow(objects.variables_among(names.items()), _Path("", title), str)
        budget += self.work + len(self._waiting)
        while self._waiting and self.work < budget:
            visit, value, path = self._waiting.popleft()
            self.work += 1
            with suppress(RuntimeError, IndexError, StopIteration):  # another thread changed a container
                visit(value, path)
        self._waiting.clear()

    def _follow(self, pairs: objects.Pairs, path: _Path, suffix: Callable[[Any], str] = lambda _: "") -> None:
        visits = self._visits
        for key, value in pairs:
            kind = type(value)
            if id(kind) not in visits:
                visits[id(kind)] = self._visit_of(kind)
            visit = visits[id(kind)]
            if visit is None or (id(kind) in _SIZED and len(value) < _SIZED[id(kind)]):
                continue
            name = None if path.name is None else path.name + suffix(key)
            inner = _Path(name, path.scope, path.held, path.weight, path.is_metric)
            self._waiting.append((visit, value, inner))

    def _visit_of(self, kind: type) -> Callable[[Any, _Path], None] | None:
        if base := objects.container_type(kind):
            return lambda container, path: self._visit_container(container, path, base)
        if kind is FunctionType:
            return self._visit_function
        if kind is objects.CACHED_FUNCTION:
            return self._visit_cache
        if issubclass(kind, np.ndarray):
            return self._visit_array
        if issubclass(kind, str | bytes | bytearray):
            return self._visit_text if id(kind) in _SIZED else None
        if (read := objects.referent_reader(kind)) is None:
            return None
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor
        is_metric = has_base(kind, "Metric")
        return lambda instance, path: self._visit_instance(instance, path, read, is_metric)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _count_tensors_among(self, pairs: objects.Pairs, path: _Path) -> None:
        """Count tensors that were already walked under another name, as a list's newest item often is."""
        tensors = [pair for pair in pairs if issubclass(type(pair[1]), torch.Tensor)]
        self._follow(tensors, _Path(None, path.scope, path.held, path.weight))

    def _visit_instance(
        self, instance: Any, path: _Path, read: Callable[[Any], objects.Pairs], is_metric: bool
    ) -> None:
        if self._is_new(instance):
            path.is_metric |= is_metric
            self._follow(read(instance), path, objects.step_to)
        elif path.held:
            self._count_tensors_among(read(instance), path)

    def _visit_function(self, function: FunctionType, path: _Path) -> None:
        if self._is_new(function):
            if path.name is None:
                self._follow(objects.function_variables(function), path)
            else:
                scope = objects.function_scope(function)
                self.scopes.add(scope)
                self._follow(objects.function_variables(function), _Path("", scope, path.held), str)

    def _visit_cache(self, function: Any, path: _Path) -> None:
        if self._is_new(function):
            self.scopes.add(LRU_CACHE)
            own = _Path(objects.cache_name(function) or path.name, LRU_CACHE)
            # One with a `maxsize` refers to its values directly, and is no leak.
            tables = (each for each in gc.get_referents(function)[-8:] if type(each) is dict)
            self._follow([(None, table) for table in tables if "__wrapped__" not in table], own)

    def _visit_container(self, container: Any, path: _Path, base: Any) -> None:
        length = base.__len__(container)
        items = objects.items_of(container, base, length)
        if not items or not self._is_new(container):
            return self._count_tensors_among(items, path) if path.held else None
        if path.name is not None:
            path.held = self._measure(path, "container", length)
            path.held.identity = id(items[0][1])
            path.held.is_bounded = base is deque and deque.maxlen.__get__(container) is not None  # type: ignore[attr-defined]
        if length > objects.NAMED_ITEMS:
            if type(items[0][1]) is int or type(items[0][1]) is float:
                self._add_host(path, id(container), _NUMBER_BYTES * length, None)
            path.name, path.weight = None, path.weight * length / len(items)
        elif base is not dict and (length > _FEW_ITEMS or base is deque):
            path.name = None if issubclass(type(items[0][1]), torch.Tensor) else path.name
        return self._follow(items, path, objects.subscript)

    def _measure(self, path: _Path, form: Form, extent: int) -> VariableSize:
        held = VariableSize(path.name or "", path.scope, form, extent, path.held, is_metric=path.is_metric)
        self.sizes.setdefault((held.name, held.scope), held)
        return held

    def _visit_tensor(self, tensor: torch.Tensor, path: _Path, view_bytes: int | None = None) -> None:
        node = node_of(tensor)
        parts = parts_of(tensor)
        own = None
        if path.name is not None and parts and not tensor.is_nested:
            own = path.held = self._measure(path, "tensor", parts[0].size)
            own.identity = tuple(tensor.shape[1:])  # it grows by rows; longer sequences are no leak
        held = path.held
        while held:
            held.tensors += path.weight
            held.graphs += path.weight * (node is not None)
            for part, address, size, storage in parts:
                place = device_name(storage.device), address
                held.tensor_bytes += held.added_bytes(place, size, path.weight)
                held.oldest = held.oldest or weakref.ref(storage)
                held.is_foreign |= place[0] == "cpu" and not is_allocated(storage)
                if size >= (held.storage_bytes or 0):
                    held.device, held.storage_bytes = place[0], size
                    held.view_bytes = view_bytes or part.numel() * part.element_size()
                if (origin := self._made.get(place)) and size >= (held.origin or origin).size_bytes / 2:
                    held.origin = origin
            held = held.parent
        if own and node is not None:
            steps, is_cut, nodes_seen = self._marks.reach(node)
            self.work += nodes_seen // 2
            if steps >= _CHAIN:
                own.form, own.extent, own.graphs, own.is_cut = "graph", steps, steps, is_cut
                own.identity = node._sequence_nr()

    def _visit_array(self, array: np.ndarray, path: _Path) -> None:
        owner = objects.owner_of(array)
        if issubclass(type(owner), torch.Tensor):  # from `tensor.numpy()`
            self._visit_tensor(owner, path, np.ndarray.nbytes.__get__(array))  # type: ignore[attr-defined]
        elif issubclass(type(owner), np.ndarray):  # and not a mapped file
            self._add_host(path, id(owner), np.ndarray.nbytes.__get__(owner), owner)  # type: ignore[attr-defined]

    def _visit_text(self, text: str | bytes | bytearray, path: _Path) -> None:
        self._add_host(path, id(text), len(text), None)

    def _add_host(self, path: _Path, key: int, size: int, array: Any) -> None:
        held = path.held
        while held:
            held.host_bytes += held.added_bytes(key, size, path.weight)
            if array is not None and held.oldest is None:
                held.oldest = weakref.ref(array)
            held = held.parent

    def _add_garbage(self) -> None:
        self.scopes.add(CYCLE)
        self.work += 10_000
        for name, tensor in tensors_among(garbage()):
            held = self.sizes.get((name, CYCLE)) or self._measure(_Path(name, CYCLE), "cycle", 0)
            held.extent += 1
            self._visit_tensor(tensor, _Path(None, CYCLE, held))


# The length from which a value of exactly this type is worth a visit. A class may not be hashable.
_SIZED = {
    **dict.fromkeys(map(id, (*objects.CONTAINERS, OrderedDict)), 1),
    **dict.fromkeys(map(id, (str, bytes, bytearray)), _LONG_TEXT),
}
