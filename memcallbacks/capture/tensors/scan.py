"""Finds the tensors that are alive, and the storages behind them, without keeping any."""

import gc
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any, TypeVar

import torch

from memcallbacks.capture.torch_private import device_name, dtype_facts
from memcallbacks.events.model import TensorInfo, make

T = TypeVar("T")

_MAX_DEPTH, _MAX_ITEMS = 4, 1000  # of the containers that a batch or an optimizer's state is searched through
SHARED_HEADER = 64  # bytes before the data of some kinds of shared memory
_take_ownership: Any = getattr(torch.Tensor, "_fix_weakref", None)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def instances(*bases: type[T]) -> list[T]:
    """Every live instance. It scans the whole heap, in about a tenth of a second: never do it per step."""
    kinds = _with_subclasses(bases)
    # `isinstance` would ask each object for its `__class__`, which wakes up lazy proxies.
    return [each for each in gc.get_objects() if type(each) in kinds]


def _with_subclasses(kinds: Iterable[type]) -> set[type]:
    return {each for kind in kinds for each in (kind, *_with_subclasses(type.__subclasses__(kind)))}


def all_tensors() -> Iterator[torch.Tensor]:
    """Every tensor that Python can reach. One that only autograd or other C++ code holds is missed."""
    tensors = instances(torch.Tensor)
    # In older torch, C++ may own such an object, and empty it with a warning while we hold it. This owns it.
    if _take_ownership:
        for tensor in tensors:
            _take_ownership(tensor)
    yield from tensors
    # A gradient that Python has yet to touch is not among them. Reading `.grad` while another thread sets it
    # to None crashes torch.
    if threading.active_count() == 1:
        yield from (gradient for gradient in map(gradient_of, tensors) if gradient is not None)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    try:
        with torch._C.DisableTorchFunction():
            if (base := tensor._base) is not None and base.requires_grad:
                return None  # asking if it is a leaf would rebuild its graph
            return tensor.grad if tensor.is_leaf else None
    except RuntimeError:  # a view whose base has changed, or an object that older torch has emptied
        return None


def tensors_in(
    value: Any, name: str, depth: int = _MAX_DEPTH, width: int = _MAX_ITEMS
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a nest of containers, each with the expression that leads to it."""
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    items: Iterable[tuple[str, Any]] = ()
    if isinstance(value, Mapping):
        items = ((f"{name}[{_key_text(key)}]", item) for key, item in _stored_items(value))
    elif isinstance(value, list | tuple):
        items = ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif is_dataclass(value):
        items = ((f"{name}.{field.name}", getattr(value, field.name, None)) for field in fields(value))
    for path, item in islice(items, width if depth else 0):
        yield from tensors_in(item, path, depth - 1, width)


def _stored_items(mapping: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """What a mapping holds. It is not asked, since its own code may load data or draw random numbers."""
    holders = {"": mapping} if isinstance(mapping, dict) else getattr(mapping, "__dict__", {})
    for name, value in holders.items():
        yield from dict.items(value) if isinstance(value, dict) else [(name, value)]


def _key_text(key: Any) -> str:
    return "..." if isinstance(key, torch.Tensor) else repr(key)  # a tensor's text takes kernels and memory


def storages_of(tensor: torch.Tensor) -> list[tuple[torch.Tensor, torch.UntypedStorage]]:
    """The plain tensors that hold this one's data, with their storages: a DTensor's shard, sparse parts."""
    # Subclasses such as fastai's would run slow Python code for each of these calls.
    with torch._C.DisableTorchFunction():
        return _storages_of(tensor)


def _storages_of(tensor: Any) -> list[tuple[torch.Tensor, torch.UntypedStorage]]:
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    if is_subclass and hasattr(type(tensor), "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout in _SPARSE_PARTS:
        parts = [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[tensor.layout]]
    elif is_subclass and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return []  # a fake or wrapper tensor: asking for its address warns
    else:
        try:
            storage = tensor.untyped_storage()
            return [(tensor, storage)] if storage.data_ptr() and storage.nbytes() else []
        except RuntimeError:  # its layout has no storage
            return []
    return [found for part in parts if isinstance(part, torch.Tensor) for found in _storages_of(part)]


def shapes_of(tensors: Iterable[torch.Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    """The bytes and the shape of each tensor that has a shape."""
    with torch._C.DisableTorchFunction():
        return [(t.numel() * t.dtype.itemsize, tuple(t.shape)) for t in tensors if not t.is_nested]


def describe(
    time: int,
    tensor: torch.Tensor,
    category: str | None = None,
    name: str | None = None,
    module: str | None = None,
) -> list[TensorInfo]:
    """What is known of each storage behind a tensor."""
    found = []
    with torch._C.DisableTorchFunction():
        for part, storage in _storages_of(tensor):
            block = time, device_name(storage.device), storage.data_ptr(), storage.nbytes()
            shape, dtype = None if part.is_nested else tuple(part.shape), dtype_facts(part.dtype)[0]
            found.append(make(TensorInfo, (*block, shape, dtype, category, name, module, None, None)))
    return found
