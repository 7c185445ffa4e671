"""Finds the objects and the tensors that are alive, without keeping any."""

import gc
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, repeat, starmap
from operator import is_not, not_
from traceback import walk_stack
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from memcallbacks.capture.frames import locals_of
from memcallbacks.capture.objects import attributes_of
from memcallbacks.capture.tensors.nests import tensors_in

T = TypeVar("T")

# Only older torch needs these two. Should a newer one drop them, `id` does nothing and is true.
_use_count, _take_ownership = (getattr(torch.Tensor, name, id) for name in ("_use_count", "_fix_weakref"))
_SCRIPTED = [torch.jit.ScriptModule] if hasattr(torch.jit, "ScriptModule") else []
# A subclass may override these properties.
_base, _grad, _is_leaf, _requires_grad = (
    vars(torch._C.TensorBase)[name].__get__ for name in ("_base", "grad", "is_leaf", "requires_grad")
)
_CHUNK = 4096  # objects whose referents are listed at once


def instances(*bases: type[T]) -> list[T]:
    """Every live instance. It scans the whole heap, in about a tenth of a second: never do it per step.

    Tensors among them must go through `owned` before any other use.
    """
    return _among(_heap(), bases)


def _among(objects: list[Any], bases: Iterable[type]) -> list[Any]:
    kinds = set(_subclass_ids(bases))  # a class may not be hashable
    return list(compress(objects, map(kinds.__contains__, map(id, map(type, objects)))))


def _subclass_ids(kinds: Iterable[type]) -> Iterator[int]:
    for kind in kinds:
        yield id(kind)
        yield from _subclass_ids(type.__subclasses__(kind))


def listed_objects(generation: int | None = None) -> np.ndarray:
    """What the collector lists, but for tuples. It is an array since a list would be among its own items.

    A thread that is building a tuple raises SystemError if we hold that, so no Python may run while we do.
    """
    heap: list[Any] = []
    fill: Iterator[Any] = filter(None, map(heap.extend, map(gc.get_objects, [generation])))
    others = compress(heap, map(is_not, map(type, heap), repeat(tuple)))
    clear: Iterator[Any] = filter(None, starmap(heap.clear, [()]))
    return np.fromiter(chain(fill, others, clear), object)


def _heap() -> list[Any]:
    objects: list[Any] = listed_objects().tolist()
    # Python 3.12 freezes some objects itself. A freeze that hides a tensor also hides its class.
    if gc.get_freeze_count() and id(torch.Tensor) not in map(id, objects):
        return with_frozen(objects)
    return objects


def with_frozen(objects: list[Any]) -> list[Any]:
    """These and all that they lead to. The collector does not list what `gc.freeze()` has set aside."""
    frames = [frame for top in sys._current_frames().values() for frame, _ in walk_stack(top)]
    theirs = (frame for frame in frames if frame.f_globals is not globals())
    objects += [sys.modules, *map(locals_of, theirs)]
    del frames  # this call's own is among them
    seen, done = set(map(id, objects)), 0
    while chunk := objects[done : done + _CHUNK]:
        done += len(chunk)
        for each in filter(gc.is_tracked, gc.get_referents(*chunk)):
            if id(each) not in seen:
                seen.add(id(each))
                objects.append(each)
    return objects


def owned(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those of the collector's tensors that are safe to use, and stay so while we hold them.

    In older torch, C++ may own such an object. If it has no use left, a thread such as gloo's is waiting for
    the GIL to finish destroying it, and any call on it would free it twice.
    """
    with torch._C.DisableTorchFunction():
        deque(map(_take_ownership, filter(_use_count, tensors)), 0)  # no Python runs between the two
        return list(filter(_use_count, tensors))


class Scan(NamedTuple):
    """Every tensor that Python can reach. One that only autograd or other C++ code holds is missed."""

    tensors: list[torch.Tensor]
    has_loaded_script: bool  # such a module keeps parts of its file in blocks of the CPU's allocator


def scan() -> Scan:
    tensors: list[Any] = instances(torch.Tensor, *_SCRIPTED)
    if scripted := _among(tensors, _SCRIPTED):
        tensors = _among(tensors, [torch.Tensor])
    modules = [each for each in map(dict, map(attributes_of, scripted)) if "_c" in each]  # or it wraps one
    with torch._C.DisableTorchFunction():
        tensors = owned(tensors)
        for module in modules:
            with suppress(RuntimeError):  # it holds something that Python has no type for
                tensors += _held_by_torchscript(module["_c"])
        # A gradient that Python has yet to touch is not among them. Reading `.grad` while another thread sets
        # it to None crashes torch.
        if threading.active_count() == 1:
            tensors += [gradient for gradient in _gradients_of(tensors) if gradient is not None]
    return Scan(tensors, any(getattr(each.get("_concrete_type"), "py_class", 0) is None for each in modules))


def _gradients_of(tensors: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """As `gradient_of` for each, in any order, but quick for those of a data set."""
    try:
        learns = list(map(_requires_grad, tensors))
        return [
            *map(gradient_of, compress(tensors, learns)),
            *map(_grad, compress(tensors, map(not_, learns))),
        ]
    except RuntimeError:  # an object that older torch has emptied
        return list(map(gradient_of, tensors))


def _held_by_torchscript(module: Any) -> Iterator[torch.Tensor]:
    """A scripted module's attributes, and its constants, which hold the weights of a frozen one."""
    values = [value for _, value in vars(torch._C)["_jit_debug_module_iterators"](module)["named_attributes"]]
    for graph in (module._get_method(name).graph for name in module._method_names()):
        outputs = (node.output() for node in graph.findAllNodes("prim::Constant"))
        values += [each.toIValue() for each in outputs if "Tensor" in str(each.type())]
    return (tensor for value in values for _, tensor in tensors_in(value, ""))


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    try:
        with torch._C.DisableTorchFunction():
            if (base := _base(tensor)) is not None and _requires_grad(base):
                return None  # asking if it is a leaf would rebuild its graph
            return _grad(tensor) if _is_leaf(tensor) else None
    except RuntimeError:  # a view whose base has changed, or an object that older torch has emptied
        return None
