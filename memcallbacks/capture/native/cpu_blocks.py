"""Tells the recorder of the CPU's blocks that it did not see born: older ones, and those of NumPy."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from memcallbacks.capture.native import _recorder
from memcallbacks.capture.patch import intercept
from memcallbacks.capture.tensors.blocks import cpu_blocks
from memcallbacks.capture.tensors.extents import Extents
from memcallbacks.capture.tensors.storages import parts_of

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

    def count_new(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count a batch. Most were seen born, and cost only a look."""
        parts = (part for tensor in tensors for part in parts_of(tensor))
        if new := [part.tensor for part in parts if not _recorder.is_counted(part.address)]:
            self.count(new, is_scan=False)

    def count(self, tensors: Iterable[torch.Tensor], *, is_scan: bool) -> None:
        blocks = cpu_blocks(tensors)
        _recorder.count_blocks(blocks.addresses[blocks.are_allocated], blocks.sizes[blocks.are_allocated])
        if not blocks.are_allocated.all():
            addresses, sizes = self._extents.add(blocks.where(~blocks.are_allocated))
            are_inside = np.frombuffer(_recorder.find_inside(addresses, is_scan), bool)
            self._aliases.update(addresses[are_inside].tolist())
            if size := int(sizes[~are_inside].sum()):
                _recorder.change_level(int(addresses[~are_inside][0]), size)

    def _release(self, address: int, size: int) -> None:
        if address in self._aliases:
            self._aliases.remove(address)
        else:
            _recorder.change_level(address, -size)

    def _share(self, share: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
        was_shared = storage.is_shared()
        handle = share(storage, *args, **kwargs)
        if not was_shared:
            self._extents.remove(storage)
        return handle
