"""The memory behind a tensor, found without running an op that the user could see, or changing anything."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from memcallbacks.capture.objects import is_a
from memcallbacks.capture.torch_private import device_name, dtype_facts
from memcallbacks.events.model import TensorInfo, make

_C: Any = torch._C
_Tensor = _C.TensorBase  # a subclass may override its methods
_address_of = _C._data_address  # `data_ptr()` would copy a copy-on-write storage
_MKLDNN = vars(torch)["_mkldnn"]
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}

Owner = torch.UntypedStorage | torch.Tensor  # an MKLDNN tensor has no storage, and stands in for one


class Part(NamedTuple):
    """A plain tensor that holds some of another's data, and the whole block that it is a view of."""

    tensor: torch.Tensor
    address: int
    size: int
    owner: Owner


def parts_of(tensor: torch.Tensor) -> list[Part]:
    """The tensor itself, or else a DTensor's shard, a sparse tensor's indices and values, and the like."""
    # Subclasses such as fastai's would run Python code for each of these calls.
    with torch._C.DisableTorchFunction():
        return _parts_of(tensor)


def _parts_of(tensor: Any) -> list[Part]:
    kind = type(tensor)
    is_subclass = kind is not torch.Tensor and kind is not torch.nn.Parameter
    try:
        if is_subclass and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif (layout := _Tensor.layout.__get__(tensor)) is _MKLDNN:
            with torch._C._DisableTorchDispatch():
                size = torch.ops.mkldnn._nbytes(tensor)
                return [Part(tensor, torch.ops.mkldnn.data_ptr(tensor), size, tensor)] if size else []
        elif layout in _SPARSE_PARTS:
            with torch._C._DisableTorchDispatch():
                inner = [getattr(_Tensor, name)(_Tensor.detach(tensor)) for name in _SPARSE_PARTS[layout]]
        else:
            storage, address = _Tensor.untyped_storage(tensor), _address_of(tensor)
            size = storage.nbytes()
            return [make(Part, (tensor, address, size, storage))] if address and size else []
    except Exception:  # a fake tensor, one without a storage, or a wrapper that is only half built
        return []
    return [part for each in inner if is_a(each, torch.Tensor) for part in _parts_of(each)]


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
        for part, address, size, owner in _parts_of(tensor):
            block = time, device_name(owner.device), address, size
            shape, dtype = None if part.is_nested else tuple(part.shape), dtype_facts(part.dtype)[0]
            found.append(make(TensorInfo, (*block, shape, dtype, category, name, module, None, None)))
    return found
