"""Follows the CPU's blocks whose end no allocator reports, by weak references to their storages."""

import threading
import weakref
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import compress, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdRef

from memcallbacks.capture.tensors.blocks import Blocks
from memcallbacks.capture.tensors.storages import Owner


def _reference(owner: Owner, callback: Any = None) -> weakref.ref[Owner]:
    """One that equals others to the same owner. A plain one would compare tensors by their values."""
    return (weakref.ref if type(owner) is torch.UntypedStorage else WeakIdRef)(owner, callback)


class Extents:
    """Disjoint stretches of memory, each of which lasts until the last storage that touches it dies.

    So storages that overlap, such as windows on one NumPy array, count once.
    """

    def __init__(self, on_free: Callable[[int, int], None]) -> None:
        self._on_free = on_free
        self._lock = threading.RLock()  # a storage may die on any thread
        self.clear()

    def clear(self) -> None:
        # The address is in the upper half of a number, and the size in the lower: there may be millions.
        self._blocks: dict[weakref.ref[Owner], int] = {}
        self._starts, self._ends, self._users = array("Q"), array("Q"), array("Q")
        self._dead = 0  # extents without users, which stay for now since closing a gap moves all the rest

    def covers(self, address: int) -> bool:
        at = bisect_right(self._starts, address) - 1
        return at >= 0 and address < self._ends[at] and self._users[at] > 0

    def add(self, blocks: Blocks) -> tuple[np.ndarray, np.ndarray]:
        """Follow these. Returns the addresses and sizes of the memory that no extent had before, in order."""
        with self._lock:
            self._compact()
            if self._blocks:
                blocks = blocks.where([_reference(owner) not in self._blocks for owner in blocks.owners])
            starts, ends = blocks.addresses, blocks.addresses + blocks.sizes
            is_plain = set(map(type, blocks.owners)) == {torch.UntypedStorage}  # and so quicker
            references: Any = map(
                weakref.ref if is_plain else _reference, blocks.owners, repeat(self._release)
            )
            packed = (start << 64 | size for start, size in zip(starts.data, blocks.sizes.data, strict=True))
            self._blocks.update(zip(references, packed, strict=True))
            if len(starts) and not self._starts:
                return self._begin(starts, ends)
            gaps = [gap for block in zip(starts.data, ends.data, strict=True) for gap in self._use(*block)]
        addresses, sizes = np.array(gaps, np.int64).reshape(-1, 2).T.copy()
        return addresses, sizes

    def _compact(self) -> None:
        if self._dead > 64 + len(self._users) // 2:
            for column in (self._starts, self._ends, self._users):
                column[:] = array("Q", compress(column, self._users))
            self._dead = 0

    def _begin(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Make the first extents, one for each run of blocks that overlap."""
        reach = np.maximum.accumulate(ends)
        bounds = np.flatnonzero(np.concatenate([[True], starts[1:] >= reach[:-1], [True]]))
        starts, ends, users = starts[bounds[:-1]], reach[bounds[1:] - 1], np.diff(bounds)
        self._starts, self._ends, self._users = (array("Q", each.tobytes()) for each in (starts, ends, users))
        return starts, ends - starts

    def _touching(self, start: int, end: int) -> range:
        return range(bisect_right(self._ends, start), bisect_left(self._starts, end))

    def _use(self, start: int, end: int) -> list[tuple[int, int]]:
        """Be one more user of the extents from `start` to `end`, and fill the gaps with new ones."""
        touched, gaps = self._touching(start, end), []
        live = [(self._starts[at], self._ends[at], self._users[at] + 1) for at in touched if self._users[at]]
        for first, last, _ in [*live, (end, end, 0)]:
            if start < first:
                gaps.append((start, first, 1))
            start = last
        self._dead -= len(touched) - len(live)
        columns = zip(*sorted(live + gaps), strict=True)
        for column, values in zip((self._starts, self._ends, self._users), columns, strict=True):
            column[touched.start : touched.stop] = array("Q", values)
        return [(first, last - first) for first, last, _ in gaps]

    def remove(self, owner: Owner) -> None:
        """Stop following a storage that has moved to other memory."""
        self._release(_reference(owner))

    def _release(self, reference: weakref.ref[Owner]) -> None:
        with self._lock:
            start, size = divmod(self._blocks.pop(reference, 0), 2**64)
            for at in self._touching(start, start + size):
                self._users[at] -= 1
                if not self._users[at]:
                    self._dead += 1
                    self._on_free(self._starts[at], self._ends[at] - self._starts[at])
