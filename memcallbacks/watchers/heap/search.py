"""A bounded search for the variable that holds each storage.

Unlike the walk for leaks it takes every item of all but very large containers, and goes into other models,
their optimizers and autograd's graphs. The first variable that it comes from is the holder.
"""

import gc
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from memcallbacks.capture.objects import attributes_of, has_base, is_a
from memcallbacks.capture.tensors.scan import gradient_of, scan
from memcallbacks.capture.tensors.storages import describe, parts_of
from memcallbacks.capture.tensors.wrappers import registered, submodules
from memcallbacks.capture.torch_private import node_of
from memcallbacks.events.model import TensorInfo
from memcallbacks.store.notes.holding import LRU_CACHE, Content
from memcallbacks.units import MIB
from memcallbacks.watchers.heap import objects
from memcallbacks.watchers.heap.saved import parents_of, saved_by

Place = tuple[str, int]  # a storage's device and address

_ALL_ITEMS = 2048  # a larger container is judged by a sample
_MOST_SCANNED = 20_000
_LET_GO = ("garbage", "traceback", "output")  # whatever is below one of these has the same remedy
_DATA = ("torch.utils.data.dataset.Dataset", "torch.utils.data.dataloader.DataLoader", "Datasets", "TfmdDL")
_REGISTERED = ("_modules", "_parameters", "_buffers")


class Path(NamedTuple):
    """How the search came to a value. `name` ends with the last attribute, and `tail` has the rest."""

    name: str
    scope: str
    content: Content = "tensors"
    root: str = ""  # the variable that it began with
    tail: str | None = ""  # None inside a model or another thing that is named as a whole
    weight: float = 1  # how many items a sampled one stands for
    model: int | None = None  # the id of the outermost module

    def into(self, content: Content, *, is_whole: bool = True) -> "Path":
        content = self.content if self.content in _LET_GO else content
        return self._replace(content=content, tail=None if is_whole else self.tail)


@dataclass(slots=True)
class Found:
    """A storage, and the path to it."""

    info: TensorInfo
    storage: "weakref.ref[torch.UntypedStorage]"
    path: Path
    weight: float
    is_parameter: bool


class Search:
    """Follows one set of variables after another, and passes over the `known` storages and the `skipped`.

    Tensors whose graph has nodes from the number `newest` on are the open step's, and are left out too.
    """

    def __init__(
        self, known: Container[Place] = (), skipped: Collection[Any] = (), newest: int | None = None
    ) -> None:
        self.found: dict[Place, Found] = {}
        self.data: set[tuple[str, str]] = set()  # the names and scopes of what a data set refers to as well
        self.work = 0
        self._known, self._skipped, self._newest = known, set(map(id, skipped)), newest
        self._seen: dict[int, Path] = {}
        self._visits: dict[int, Callable[[Any, Path], None] | None] = {}
        self._waiting: deque[tuple[Callable[[Any, Path], None], Any, Path]] = deque()
        self._graphs: deque[tuple[Any, Path]] = deque()
        self._nodes: set[Any] = set()  # Python's object for a node lasts only while it is referred to
        self._within: Container[int] | None = None

    def follow(
        self, roots: Iterable[tuple[Path, Any]], budget: int, within: Container[int] | None = None
    ) -> None:
        """Go breadth first from these, and last through graphs. `within` has the ids of all to go through."""
        self._within = within
        try:
            with torch._C.DisableTorchFunction():
                for path, value in roots:
                    if id(value) in self._skipped and is_a(value, nn.Module) and not path.scope:
                        self._add_attributes(value, path)
                    else:
                        self._add([value], path)
                self._run(self.work + len(self._waiting) + budget)
        finally:
            for each in (self._waiting, self._graphs, self._nodes, self._visits):
                each.clear()  # they hold the user's objects, and our own methods

    def sizes(self) -> Counter[str]:
        """What has been found, by device."""
        sizes: Counter[str] = Counter()
        for each in self.found.values():
            sizes[each.info.device] += round(each.info.size * each.weight)
        return sizes

    def has_missed(self) -> bool:
        """Whether Python has a large tensor, or one with a graph, that is not found. It scans the heap."""
        tensors, size = scan().tensors, 0
        self.work += 20_000
        with torch._C.DisableTorchFunction():
            for tensor in tensors[-_MOST_SCANNED:]:
                for info in describe(0, tensor):
                    if (place := (info.device, info.address)) not in self.found and place not in self._known:
                        size += MIB if node_of(tensor) else info.size
        return size >= MIB or len(tensors) > _MOST_SCANNED

    def _run(self, limit: int) -> None:
        while (self._waiting or self._graphs) and self.work < limit:
            self.work += 1
            if self._waiting:
                visit, value, path = self._waiting.popleft()
                with suppress(RuntimeError, IndexError, StopIteration):  # another thread changed a container
                    visit(value, path)
            else:
                self._visit_node(*self._graphs.popleft())

    def _add(self, values: Iterable[Any], path: Path) -> None:
        for value in values:
            if visit := self._visit_for(value, path):
                self._waiting.append((visit, value, path))

    def _add_named(self, pairs: objects.Pairs, path: Path, *, are_items: bool) -> None:
        if path.tail is None:
            return self._add((value for _, value in pairs), path)
        for key, value in pairs:
            if visit := self._visit_for(value, path):
                if are_items:
                    inner = path._replace(tail=path.tail + objects.subscript(key))
                elif step := objects.step_to(key):
                    inner = path._replace(name=path.name + path.tail + step, tail="")
                else:
                    inner = path
                self._waiting.append((visit, value, inner))
        return None

    def _visit_for(self, value: Any, path: Path) -> Callable[[Any, Path], None] | None:
        kind = type(value)
        if id(kind) not in self._visits:
            self._visits[id(kind)] = self._visit_of(kind)
        if (visit := self._visits[id(kind)]) is None or id(value) in self._skipped:
            return None
        if not issubclass(kind, torch.Tensor | np.ndarray):
            if not objects.may_hold(value) or (self._within is not None and id(value) not in self._within):
                return None
            if first := self._seen.get(id(value)):
                self._meet_again(first, path)
                return None
        return visit

    def _meet_again(self, first: Path, path: Path) -> None:
        if path.content == "data":
            self.data.add((first.name, first.scope))

    def _is_new(self, value: Any, path: Path) -> bool:
        if (first := self._seen.get(id(value))) is None:
            self._seen[id(value)] = path
            return True
        self._meet_again(first, path)
        return False

    def _visit_of(self, kind: type) -> Callable[[Any, Path], None] | None:
        if base := objects.container_type(kind):
            return lambda container, path: self._visit_container(container, path, base)
        special: dict[Any, Callable[[Any, Path], None]] = {
            torch.Tensor: self._visit_tensor,
            np.ndarray: self._visit_array,
            nn.Module: self._visit_module,
            torch.optim.Optimizer: self._visit_optimizer,
            FunctionType: self._visit_function,
            objects.CACHED_FUNCTION: self._visit_cache,
        }
        if visit := next((special[base] for base in special if issubclass(kind, base)), None):
            return visit
        if issubclass(kind, str | bytes) or (read := objects.referent_reader(kind, _ALL_ITEMS)) is None:
            return None
        is_error, is_data = issubclass(kind, BaseException), has_base(kind, *_DATA)

        def visit_instance(instance: Any, path: Path) -> None:
            if is_error or is_data:
                path = path.into("traceback" if is_error else "data", is_whole=is_error)
            if self._is_new(instance, path):
                self._add_named(read(instance), path, are_items=False)

        return visit_instance

    def _visit_container(self, container: Any, path: Path, base: Any) -> None:
        if self._is_new(container, path) and not objects.is_namespace(container):
            self._add_items(container, path, base)

    def _add_items(self, container: Any, path: Path, base: Any) -> None:
        length = base.__len__(container)
        items = objects.items_of(container, base, length, _ALL_ITEMS)
        self.work += len(items) // 8
        if length > len(items) > 0:
            path = path._replace(weight=path.weight * length / len(items))
        self._add_named(items, path, are_items=True)

    def _visit_function(self, function: FunctionType, path: Path) -> None:
        if self._is_new(function, path):
            for name, value in objects.function_variables(function):
                own = path._replace(name=name, scope=objects.function_scope(function), tail="")
                self._add([value], path if path.tail is None else own)

    def _visit_cache(self, function: Any, path: Path) -> None:
        if self._is_new(function, path):
            if path.tail is not None:
                path = path._replace(name=objects.cache_name(function) or path.name, scope=LRU_CACHE)
            self._add_items(gc.get_referents(function), path.into("cache"), list)

    def _visit_module(self, module: nn.Module, path: Path) -> None:
        """Another model. Its own tensors come at once, or an optimizer or a graph would get there first."""
        path = path._replace(tail=None, model=path.model or id(module))
        for each in submodules(module):
            if id(each) not in self._skipped and self._is_new(each, path):
                self.work += 2
                for _, tensor in (*registered(each, "_parameters"), *registered(each, "_buffers")):
                    self._visit_tensor(tensor, path)
                self._add_attributes(each, path)

    def _add_attributes(self, module: nn.Module, path: Path) -> None:
        pairs = [pair for pair in attributes_of(module) if pair[0] not in _REGISTERED]
        self._add_named([*pairs, ("__class__", type(module))], path, are_items=False)

    def _visit_optimizer(self, optimizer: Any, path: Path) -> None:
        if self._is_new(optimizer, path):
            self._add((value for _, value in attributes_of(optimizer)), path.into("optimizer"))

    def _visit_array(self, array: np.ndarray, path: Path) -> None:
        if is_a(owner := objects.owner_of(array), torch.Tensor):
            self._visit_tensor(owner, path)

    def _visit_tensor(self, tensor: torch.Tensor, path: Path) -> None:
        self.work += 2
        if (node := node_of(tensor)) is not None:
            if self._newest is not None and node._sequence_nr() >= self._newest:
                return
            self._graphs.append((node, path.into("graph")))
        is_parameter = is_a(tensor, nn.Parameter)
        for part, info in zip(parts_of(tensor), describe(0, tensor), strict=False):
            place = info.device, info.address
            if first := self.found.get(place):
                first.weight = 1 if path.weight > 1 else first.weight  # the sampled items share it
                self._meet_again(first.path, path)
            elif place not in self._known and type(part.owner) is torch.UntypedStorage:
                own = path.into("graph") if node is not None else path
                self.found[place] = Found(info, weakref.ref(part.owner), own, path.weight, is_parameter)
        # Reading `.grad` while another thread sets it to None crashes torch.
        if is_parameter and threading.active_count() == 1 and (gradient := gradient_of(tensor)) is not None:
            self._visit_tensor(gradient, path)

    def _visit_node(self, node: Any, path: Path) -> None:
        if node not in self._nodes:
            self._nodes.add(node)
            self._add(saved_by(node), path)
            self._graphs += [(parent, path) for parent in parents_of(node)]
