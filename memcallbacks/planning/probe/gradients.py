"""Takes the last step's gradients off the device while the probe runs, as the next step would free them."""

import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from memcallbacks.capture.tensors.scan import gradient_of
from memcallbacks.errors import PlanError
from memcallbacks.events.history import held_blocks
from memcallbacks.planning.probe.backups import Backup
from memcallbacks.planning.recompute.tensors import is_plain

Rebuild = Callable[[], torch.Tensor]


@contextmanager
def gradients_away(
    parameters: Sequence[torch.Tensor], device: torch.device, backup: Backup
) -> Iterator[None]:
    """Let go of the parameters' gradients for the block, and give them back at its end, also after an error.

    One that something else holds, such as DDP's bucket, stays on the device, and keeps its memory.
    """
    shelf = _Shelf(device, backup)
    taken = [(each, rebuild) for each in parameters if (rebuild := shelf.put(gradient_of(each)))]
    try:
        for parameter, _ in taken:
            parameter.grad = None
        yield
    finally:
        if not _put_back(taken):
            _free_frames(sys.exc_info()[1])
            if not _put_back(taken):
                raise PlanError(
                    "Some gradients are lost: the device has no room to take them back after planning. "
                    "Let `loss` keep no tensors from one call to the next."
                )


def _put_back(taken: list[tuple[torch.Tensor, Rebuild]]) -> bool:
    """Hand out the gradients, and tell whether there was room for all."""
    try:
        while taken:
            parameter, rebuild = taken[-1]
            parameter.grad = rebuild()
            taken.pop()
    except torch.OutOfMemoryError:
        return False
    return True


def _free_frames(error: BaseException | None) -> None:
    """Free the activations of a pass that failed, which its traceback holds."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


class _Shelf:
    """Turns tensors of one device into functions that give them back, and that hold none of its memory."""

    def __init__(self, device: torch.device, backup: Backup) -> None:
        self._device, self._backup = device, backup
        self._storages: dict[int, _Storage] = {}  # by address, as tensors may share one
        segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
        # A CUDA graph writes to fixed addresses, so the blocks of private pools must stay.
        private = [segment for segment in segments if tuple(segment["segment_pool_id"]) != (0, 0)]
        self._fixed = {block.address for block in held_blocks(private)}

    def put(self, tensor: Any) -> Rebuild | None:
        """None if the tensor has to stay as it is."""
        if not isinstance(tensor, torch.Tensor) or tensor.requires_grad:
            return None
        is_wrapper = hasattr(type(tensor), "__tensor_flatten__")
        make = self._put_wrapper(tensor) if is_wrapper else self._put_plain(tensor)
        if make is None:
            return None
        original = weakref.ref(tensor)

        def rebuild() -> torch.Tensor:
            made, survivor = make(), original()  # making one also refills the storage of the other
            return made if survivor is None else survivor

        return rebuild

    def _put_wrapper(self, tensor: Any) -> Rebuild | None:
        """A tensor that is made of others, as a DTensor is of its shard."""
        names, context = tensor.__tensor_flatten__()
        moved = {name: rebuild for name in names if (rebuild := self.put(getattr(tensor, name)))}
        kept = {name: getattr(tensor, name) for name in names if name not in moved}
        unflatten, layout = type(tensor).__tensor_unflatten__, (context, tensor.shape, tensor.stride())
        if not moved:
            return None
        return lambda: unflatten(kept | {name: rebuild() for name, rebuild in moved.items()}, *layout)

    def _put_plain(self, tensor: torch.Tensor) -> Rebuild | None:
        if type(tensor) is not torch.Tensor or not is_plain(tensor) or tensor.device != self._device:
            return None
        if (address := tensor.untyped_storage().data_ptr()) in self._fixed:
            return None
        if address not in self._storages:
            self._storages[address] = _Storage(tensor.untyped_storage(), self._backup)
        storage, dtype = self._storages[address], tensor.dtype
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return lambda: torch.empty(0, dtype=dtype, device=self._device).set_(storage.restored(), *layout)


class _Storage:
    """A backup of a storage, and the storage itself for as long as something else holds it."""

    def __init__(self, storage: torch.UntypedStorage, backup: Backup) -> None:
        self._device, self._storage = storage.device, weakref.ref(storage)
        self._size, self._refill = storage.nbytes(), backup(storage)
        self._restored: torch.UntypedStorage | None = None

    def restored(self) -> torch.UntypedStorage:
        if self._restored is None:
            storage = self._storage()
            if storage is None:
                storage = torch.UntypedStorage(self._size, device=self._device)
            self._refill(storage)
            self._restored = storage
        return self._restored
