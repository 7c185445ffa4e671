"""Tells the recorder of the CPU's blocks that it did not see born: older ones, and those of NumPy."""

import weakref
from collections.abc import Iterable
from functools import partial

import torch

from memcallbacks.capture.native import _recorder
from memcallbacks.capture.tensors.scan import SHARED_HEADER, storages_of

# By address. The allocator may not own these, and then reports no free. All trackers share them.
_outsiders: dict[int, weakref.ref[torch.UntypedStorage]] = {}


def count(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        for _, storage in storages_of(tensor):
            address = storage.data_ptr()
            if _recorder.is_counted(address) or storage.device.type != "cpu":
                continue
            is_shared = storage.is_shared()
            if is_shared and _recorder.is_counted(address - SHARED_HEADER):
                continue
            _recorder.count_block(address, storage.nbytes())
            if is_shared or not storage.resizable():
                _outsiders[address] = weakref.ref(storage, partial(_release, address))


def _release(address: int, reference: weakref.ref[torch.UntypedStorage]) -> None:
    if _outsiders.get(address) is reference:
        del _outsiders[address]
        _recorder.release_block(address)


def forget() -> None:
    _outsiders.clear()
