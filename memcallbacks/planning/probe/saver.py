"""What autograd saves during the probe's passes: the moments of a tensor's life, but not its memory.

Backward gets zeros in place of the activations. It allocates all that it would for the real ones, so a pass
shows the whole step, in less memory than any plan needs.
"""

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from memcallbacks.capture.torch_private import nodes_made
from memcallbacks.planning.probe.backups import Backup
from memcallbacks.planning.probe.observers import Observer
from memcallbacks.planning.probe.to_step import Saved
from memcallbacks.planning.recompute.fingerprints import Fingerprint
from memcallbacks.planning.recompute.operators import storage_key
from memcallbacks.planning.recompute.tensors import detached, is_plain, unobserved, version_of
from memcallbacks.units import KIB

_SMALL_BYTES = 64 * KIB  # such a tensor is often a divisor, so it comes back with its values


class Saver:
    """Marks when each saved tensor is packed, first unpacked and released.

    It keeps the saves whose numbers are in `kept`, and the model's weights. A `watchful` one
    notices which are filled in after they were saved.
    """

    def __init__(
        self, observer: Observer, backup: Backup, model: torch.nn.Module, kept: set[int], *, watchful: bool
    ) -> None:
        self.observer, self.marker = observer, observer.marker
        self.phase = "forward"
        self.saves: list[Saved] = []
        self._backup, self._kept, self._watchful = backup, kept, watchful
        self._weights = {storage_key(weight) for weight in model.parameters() if is_plain(weight)}
        self._dropped: weakref.WeakValueDictionary[Any, _Dropped] = weakref.WeakValueDictionary()
        self._watched: list[tuple[int, Saved, torch.Tensor, Fingerprint]] = []

    def pack(self, tensor: torch.Tensor) -> "_SavedTensor":
        self.observer.before_save()
        with self.marker.pause([tensor]) as mark, self.marker.aside():
            is_kept = len(self.saves) in self._kept
            self.saves.append(saved := Saved(mark))
            if is_kept or not is_plain(tensor) or storage_key(tensor) in self._weights or _is_excerpt(tensor):
                return _SavedTensor(self, saved, detached(tensor), None)
            if self._watchful:
                self.look_again(before=nodes_made())
            if self._watchful and not tensor.requires_grad:  # an operator's own scratch has no gradient
                self._watched.append((nodes_made(), saved, detached(tensor), Fingerprint(tensor)))
            callers = sys._getframe(1), sys._getframe(2)
            # Watching may miss RReLU: its unwritten noise may lie in a block that holds the very same.
            saved.rewritten = any(frame.f_code is torch.nn.functional.rrelu.__code__ for frame in callers)
            return _SavedTensor(self, saved, None, self._drop(tensor, callers))

    def _drop(self, tensor: torch.Tensor, callers: Iterable[FrameType]) -> "_Layout":
        with unobserved():
            storage = tensor.untyped_storage()
            needs_values = steers_backward(tensor, callers) or storage.nbytes() <= _SMALL_BYTES
            key = storage_key(tensor), needs_values and 1 + version_of(tensor)
            dropped = self._dropped.get(key) or _Dropped(storage, self._backup if needs_values else None)
            self._dropped[key] = dropped
            return _Layout(dropped, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def look_again(self, before: int = sys.maxsize) -> None:
        """Compare the saves of earlier nodes with what they were, and let go of them."""
        while self._watched and self._watched[0][0] < before:
            _, saved, tensor, fingerprint = self._watched.pop(0)
            saved.rewritten |= not fingerprint.matches(Fingerprint(tensor))

    def unpack(self, packed: "_SavedTensor") -> torch.Tensor:
        if self.phase == "forward":
            packed.saved.early = True
            return packed.tensor()
        with self.marker.pause() as mark, self.marker.aside():
            packed.saved.unpacked = packed.saved.unpacked or mark
            return packed.tensor()

    def close(self) -> None:
        """Let go of all tensors. A graph holds its hooks where the collector cannot see the cycle."""
        self.phase = "over"
        del self.observer, self._watched


def steers_backward(tensor: torch.Tensor, callers: Iterable[FrameType]) -> bool:
    """Whether its values may decide shapes: it is an index, a mask, or an input of torch's checkpointing."""
    modules = [frame.f_globals.get("__name__") for frame in callers]
    return not tensor.is_floating_point() or "torch.utils.checkpoint" in modules


def _is_excerpt(tensor: torch.Tensor) -> bool:
    """Whether it is a few integers of too many to copy, as a batch is of a data set's tokens."""
    with unobserved():
        size = tensor.untyped_storage().nbytes()
        return not tensor.is_floating_point() and size > max(_SMALL_BYTES, 64 * tensor.nbytes)


class _Dropped:
    """A storage that was saved, and that lives on only if something else holds it."""

    def __init__(self, storage: torch.UntypedStorage, backup: Backup | None) -> None:
        self.original = self._latest = weakref.ref(storage)
        self._size, self._device = storage.nbytes(), storage.device
        self._refill = backup(storage) if backup else None

    def storage(self) -> torch.UntypedStorage:
        if (storage := self._latest()) is None:
            storage = torch.zeros(self._size, dtype=torch.uint8, device=self._device).untyped_storage()
            self._latest = weakref.ref(storage)
            if self._refill:
                self._refill(storage)
        return storage


@dataclass
class _Layout:
    """Where a saved tensor lay in its storage."""

    dropped: _Dropped
    dtype: torch.dtype
    place: tuple[Any, ...]


@dataclass
class _SavedTensor:
    """What autograd keeps during a pass. It marks the moment at which backward releases it."""

    saver: Saver
    saved: Saved
    kept: torch.Tensor | None
    layout: _Layout | None

    def tensor(self) -> torch.Tensor:
        if self.layout is None:
            assert self.kept is not None
            return self.kept
        with unobserved():
            storage = self.layout.dropped.storage()
            return torch.empty(0, dtype=self.layout.dtype, device=storage.device).set_(
                storage, *self.layout.place
            )

    def __del__(self) -> None:
        if self.saver.phase == "backward":
            self.saved.survived = self.layout is None or self.layout.dropped.original() is not None
            self.saved.released = self.saver.marker.mark()
