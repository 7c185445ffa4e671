"""The CPU's blocks behind tensors, read in bulk, as a data set may have millions."""

import ctypes
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import compress, islice
from operator import attrgetter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from memcallbacks.capture.tensors.storages import Owner, parts_of

_CHUNK = 1000


@dataclass
class Blocks:
    """Blocks as columns, in the order of their addresses.

    One that torch's CPU allocator did not make is NumPy's, a file's, or pinned or shared memory.
    """

    owners: list[Owner]
    addresses: np.ndarray
    sizes: np.ndarray
    are_allocated: np.ndarray

    def take(self, indices: np.ndarray) -> "Blocks":
        owners = list(map(self.owners.__getitem__, indices.tolist()))
        return Blocks(owners, self.addresses[indices], self.sizes[indices], self.are_allocated[indices])

    def where(self, chosen: np.ndarray | list[bool]) -> "Blocks":
        return self if np.all(chosen) else self.take(np.flatnonzero(chosen))


class _Layout(NamedTuple):
    """Which of a storage's words hold its address, its size and the function that frees its data.

    Nothing public names that function, and `torch.load` and `numpy()` make a storage look like NumPy's.
    """

    fields: list[int]
    allocators_deleter: int


@cache
def _layout() -> _Layout:
    storage = torch.UntypedStorage(77, device="cpu")
    words = list((ctypes.c_uint64 * 8).from_address(storage._cdata))
    address = words.index(storage.data_ptr())
    deleter = address + (1 if words[address + 1] != words[address] else 2)  # C++ libraries differ in this
    return _Layout([address, words.index(77, address), deleter], words[deleter])


def _field(storage: torch.UntypedStorage, index: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(storage._cdata + 8 * _layout().fields[index])


def address_field(storage: torch.UntypedStorage) -> ctypes.c_uint64:
    """A view of where a storage keeps its data's address, good until its weak references are called."""
    return _field(storage, 0)


def is_allocated(owner: Owner) -> bool:
    return type(owner) is not torch.UntypedStorage or _field(owner, 2).value == _layout().allocators_deleter


def cpu_blocks(tensors: Iterable[torch.Tensor]) -> Blocks:
    """One for each storage."""
    owners: list[Owner] = []
    opaque, tensors = {}, iter(tensors)
    with torch._C.DisableTorchFunction():
        while chunk := list(islice(tensors, _CHUNK)):
            with suppress(RuntimeError):  # one has no storage
                if set(map(id, map(type, chunk))) == {id(torch.Tensor)}:
                    on_cpu = compress(chunk, map(attrgetter("is_cpu"), chunk))
                    owners += list(map(torch.Tensor.untyped_storage, on_cpu))
                    continue
            for part in (part for tensor in chunk for part in parts_of(tensor)):
                if type(part.owner) is not torch.UntypedStorage:
                    opaque[part.address] = part
                elif part.owner.device.type == "cpu":
                    owners.append(part.owner)
    places = np.fromiter(map(attrgetter("_cdata"), owners), np.int64, len(owners))
    fields, deleter = _layout()
    rows = _words_at(places[:, None] + 8 * np.array(fields))
    if opaque:
        rows = np.vstack([rows, [(part.address, part.size, deleter) for part in opaque.values()]])
        places, owners = np.append(places, list(opaque)), owners + [part.owner for part in opaque.values()]
    addresses, sizes, deleters = rows.T
    order = np.lexsort((places, addresses))
    is_first = np.diff(places[order], prepend=0) != 0
    order = order[is_first & (addresses[order] != 0) & (sizes[order] > 0)]
    return Blocks(owners, addresses, sizes, deleters == deleter).take(order)


def _words_at(addresses: np.ndarray) -> np.ndarray:
    if not addresses.size:
        return addresses
    low = int(addresses.min())
    span = {"data": (low, True), "shape": ((int(addresses.max()) - low) // 8 + 1,), "typestr": "<i8"}
    words: np.ndarray = np.asarray(SimpleNamespace(__array_interface__=span | {"version": 3}))
    return words[(addresses - low) // 8]  # nothing between them is touched
