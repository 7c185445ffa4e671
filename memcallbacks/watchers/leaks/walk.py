"""One bounded walk from the user's variables, which sums up what each container and each named tensor holds.

It is no scan of the heap: it goes breadth first, samples large containers, and stops at its budget.
"""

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

from memcallbacks.capture.tensors.scan import storages_of
from memcallbacks.capture.tensors.wrappers import has_base
from memcallbacks.capture.torch_private import device_name, node_of
from memcallbacks.events.decoder import StorageRow
from memcallbacks.store.notes import Form
from memcallbacks.watchers.leaks import objects
from memcallbacks.watchers.leaks.cycles import garbage_tensors
from memcallbacks.watchers.leaks.graphs import StepMarks
from memcallbacks.watchers.variables import user_scopes

CYCLE = "in a reference cycle"

_NUMBER_BYTES = 32  # with the pointer to it
_LONG_TEXT = 256
_FEW_ITEMS = 8  # a list this short may be one running total per loss
_CHAIN = 3  # one step's graph may straddle two


@dataclass(slots=True, eq=False)
class Holding:
    """What one variable holds at one time, in plain numbers."""

    name: str
    scope: str
    form: Form
    extent: int  # a container's length, the steps in a graph, or a tensor's bytes
    parent: "Holding | None" = None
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
        """A sampled block stands for `weight` like it, unless it turns up twice: then the items share it."""
        before = self.weights.get(key)
        self.weights[key] = weight if before is None else 1
        return size * (self.weights[key] - (before or 0))


@dataclass(slots=True)
class _Way:
    """How the walk came to a value. `name` is None below a sampled container."""

    name: str | None
    scope: str
    holding: Holding | None = None  # the nearest container
    weight: float = 1
    is_metric: bool = False


class Survey:
    """`made` has the storages that the step just traced left behind, by device and address."""

    def __init__(
        self,
        modules: Iterable[tuple[str, nn.Module]],
        budget: int,
        marks: StepMarks,
        made: Mapping[tuple[str, int], StorageRow],
        with_garbage: bool = False,
    ) -> None:
        self.holdings: dict[tuple[str, str], Holding] = {}
        self.scopes = {""}
        self.work = 0
        self._marks, self._made = marks, made
        self._visits: dict[int, Callable[[Any, _Way], None] | None] = {}
        self._waiting: deque[tuple[Callable[[Any, _Way], None], Any, _Way]] = deque()
        self._seen: set[int] = set()
        try:
            with torch._C.DisableTorchFunction():
                if with_garbage:
                    self._add_garbage()
                self._walk(modules, budget)
        finally:
            self._waiting.clear()
            self._visits.clear()  # its methods would tie us into a cycle
        for holding in self.holdings.values():
            holding.weights.clear()
        self.holdings = {key: each for key, each in self.holdings.items() if each.tensors or each.host_bytes}

    def _walk(self, modules: Iterable[tuple[str, nn.Module]], budget: int) -> None:
        for name, module in modules:
            self._follow([(None, module)], _Way("self" + "".join(map(_step_to, name.split("."))), ""))
        for title, variables in user_scopes():
            self.scopes.add(title)
            self._follow_variables(variables.items(), title)
        budget += self.work + len(self._waiting)
        while self._waiting and self.work < budget:
            visit, value, way = self._waiting.popleft()
            self.work += 1
            with suppress(RuntimeError, IndexError, StopIteration):  # another thread changed a container
                visit(value, way)

    def _follow_variables(self, variables: objects.Pairs, scope: str) -> None:
        named = [
            pair for pair in variables if type(pair[0]) is str and not pair[0].startswith(("__", "@", "."))
        ]
        self._follow(named, _Way("", scope), str)

    def _follow(self, pairs: objects.Pairs, way: _Way, suffix: Callable[[Any], str] = lambda _: "") -> None:
        visits = self._visits
        for key, value in pairs:
            kind = type(value)
            visit = (
                visits[id(kind)] if id(kind) in visits else visits.setdefault(id(kind), self._visit_of(kind))
            )
            if visit is None or (kind in _SIZED and len(value) < _SIZED[kind]):
                continue
            name = None if way.name is None else way.name + suffix(key)
            self._waiting.append(
                (visit, value, _Way(name, way.scope, way.holding, way.weight, way.is_metric))
            )

    def _visit_of(self, kind: type) -> Callable[[Any, _Way], None] | None:
        if base := objects.container_type(kind):
            return lambda container, way: self._visit_container(container, way, base)
        if kind is FunctionType:
            return self._visit_function
        if issubclass(kind, np.ndarray):
            return self._visit_array
        if issubclass(kind, str | bytes | bytearray):
            return self._visit_text if kind in _SIZED else None
        if (read := objects.attribute_reader(kind)) is None:
            return None
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor
        is_metric = has_base(kind, "Metric")
        return lambda instance, way: self._visit_instance(instance, way, read, is_metric)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _count_tensors_among(self, pairs: objects.Pairs, way: _Way) -> None:
        """A list's newest item is often a local too, and was walked under that name. It counts for both."""
        tensors = [pair for pair in pairs if issubclass(type(pair[1]), torch.Tensor)]
        self._follow(tensors, _Way(None, way.scope, way.holding, way.weight))

    def _visit_instance(
        self, instance: Any, way: _Way, read: Callable[[Any], objects.Pairs], is_metric: bool
    ) -> None:
        if self._is_new(instance):
            way.is_metric |= is_metric
            self._follow(read(instance), way, _step_to)
        elif way.holding:
            self._count_tensors_among(read(instance), way)

    def _visit_function(self, function: FunctionType, way: _Way) -> None:
        if self._is_new(function):
            if way.name is None:
                self._follow(objects.function_variables(function), way)
            else:
                scope = f"kept by {function.__qualname__.replace('.<locals>', '')}()"
                self.scopes.add(scope)
                self._follow(objects.function_variables(function), _Way("", scope, way.holding), str)

    def _visit_container(self, container: Any, way: _Way, base: Any) -> None:
        length = base.__len__(container)
        items = objects.items_of(container, base, length)
        if not items or not self._is_new(container):
            return self._count_tensors_among(items, way) if way.holding else None
        if way.name is not None:
            way.holding = self._holding(way, "container", length)
            way.holding.identity = id(items[0][1])
            way.holding.is_bounded = base is deque and deque.maxlen.__get__(container) is not None  # type: ignore[attr-defined]
        if length > objects.NAMED_ITEMS:
            if type(items[0][1]) in (int, float):
                self._add_host(way, id(container), _NUMBER_BYTES * length, None)
            way.name, way.weight = None, way.weight * length / len(items)
        elif base is not dict and (length > _FEW_ITEMS or base is deque):
            way.name = None if issubclass(type(items[0][1]), torch.Tensor) else way.name
        return self._follow(items, way, _subscript)

    def _holding(self, way: _Way, form: Form, extent: int) -> Holding:
        holding = Holding(way.name or "", way.scope, form, extent, way.holding, is_metric=way.is_metric)
        self.holdings.setdefault((holding.name, holding.scope), holding)
        return holding

    def _visit_tensor(self, tensor: torch.Tensor, way: _Way, view_bytes: int | None = None) -> None:
        node = node_of(tensor)
        parts = storages_of(tensor)
        own = None
        if way.name is not None and parts and not tensor.is_nested:
            own = way.holding = self._holding(way, "tensor", parts[0][1].nbytes())
            own.identity = tuple(tensor.shape[1:])  # it grows by rows; longer sequences are no leak
        holding = way.holding
        while holding:
            holding.tensors += way.weight
            holding.graphs += way.weight * (node is not None)
            for part, storage in parts:
                place, size = (device_name(storage.device), storage.data_ptr()), storage.nbytes()
                holding.tensor_bytes += holding.added_bytes(place, size, way.weight)
                holding.oldest = holding.oldest or weakref.ref(storage)
                holding.is_foreign |= not storage.resizable()
                if size >= (holding.storage_bytes or 0):
                    holding.device, holding.storage_bytes = place[0], size
                    holding.view_bytes = view_bytes or part.numel() * part.element_size()
                if (origin := self._made.get(place)) and size >= (holding.origin or origin).size_bytes / 2:
                    holding.origin = origin
            holding = holding.parent
        if own and node is not None:
            steps, is_cut, nodes_seen = self._marks.reach(node)
            self.work += nodes_seen // 2
            if steps >= _CHAIN:
                own.form, own.extent, own.graphs, own.is_cut = "graph", steps, steps, is_cut
                own.identity = node._sequence_nr()

    def _visit_array(self, array: np.ndarray, way: _Way) -> None:
        owner: Any = array
        while issubclass(type(owner), np.ndarray) and (base := np.ndarray.base.__get__(owner)) is not None:  # type: ignore[attr-defined]
            owner = base
        if issubclass(type(owner), torch.Tensor):  # from `tensor.numpy()`
            self._visit_tensor(owner, way, np.ndarray.nbytes.__get__(array))  # type: ignore[attr-defined]
        elif issubclass(type(owner), np.ndarray):  # and not a mapped file
            self._add_host(way, id(owner), np.ndarray.nbytes.__get__(owner), owner)  # type: ignore[attr-defined]

    def _visit_text(self, text: str | bytes | bytearray, way: _Way) -> None:
        self._add_host(way, id(text), len(text), None)

    def _add_host(self, way: _Way, key: int, size: int, array: Any) -> None:
        holding = way.holding
        while holding:
            holding.host_bytes += holding.added_bytes(key, size, way.weight)
            if array is not None and holding.oldest is None:
                holding.oldest = weakref.ref(array)
            holding = holding.parent

    def _add_garbage(self) -> None:
        self.scopes.add(CYCLE)
        self.work += 10_000
        for name, tensor in garbage_tensors():
            holding = self.holdings.get((name, CYCLE)) or self._holding(_Way(name, CYCLE), "cycle", 0)
            holding.extent += 1
            self._visit_tensor(tensor, _Way(None, CYCLE, holding))


# The length from which a value of exactly this type is worth a visit.
_SIZED: dict[type, int] = {
    **dict.fromkeys((*objects.CONTAINERS, OrderedDict), 1),
    **dict.fromkeys((str, bytes, bytearray), _LONG_TEXT),
}


def _step_to(name: Any) -> str:
    if type(name) is not str or name in ("", "__class__"):
        return ""
    return f"[{name}]" if name.isdecimal() else f".{name}"


def _subscript(key: Any) -> str:
    return f"[{key!r}]" if type(key) is int or (type(key) is str and len(key) < 60) else f"[<{id(key):x}>]"
