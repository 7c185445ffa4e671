"""Tells the recorder of the CPU's blocks that it did not see born: older ones, and those of NumPy."""

from array import array
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from memcallbacks.capture.native import _recorder
from memcallbacks.capture.patch import intercept
from memcallbacks.capture.tensors.extents import Extents
from memcallbacks.capture.tensors.storages import cpu_blocks, is_allocated

# Every way to share a storage ends in one of these, which move its data.
_SHARING = ("_share_fd_cpu_", "_share_filename_cpu_")


class CpuBlocks:
    """Counts blocks, and follows those whose end the allocator does not report. A process needs only one."""

    def __init__(self) -> None:
        self._extents = Extents(self._release)
        self._aliases: set[int] = set()  # extents in a block that is counted anyway, as after `numpy()`
        self._undo = ExitStack()
        self._undo.callback(self._extents.clear)
        for name in _SHARING:
            self._undo.callback(intercept(torch.UntypedStorage, name, self._share))

    def close(self) -> None:
        self._undo.close()

    def count(self, tensors: Iterable[torch.Tensor], *, is_scan: bool = False) -> None:
        outsiders = []
        for block in cpu_blocks(tensors):
            address, size, owner = block
            if not is_allocated(owner):
                outsiders.append(block)
            elif not _recorder.is_counted(address):
                _recorder.count_block(address, size)
        if outsiders and (extents := self._extents.add(outsiders)):
            are_inside = _recorder.find_inside(array("Q", [address for address, _ in extents]), is_scan)
            for (address, size), is_inside in zip(extents, are_inside, strict=True):
                if is_inside:
                    self._aliases.add(address)
                else:
                    _recorder.count_block(address, size)

    def _release(self, address: int, size: int) -> None:
        if address in self._aliases:
            self._aliases.remove(address)
        else:
            _recorder.release_block(address)

    def _share(self, share: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
        was_shared = storage.is_shared()
        handle = share(storage, *args, **kwargs)
        if not was_shared:
            self._extents.remove(storage)
        return handle
