"""Keeps the CPU's level right while gloo's threads free blocks, which no recording sees.

Whether a collective's buffer dies on the caller's thread or on gloo's is a race, so events alone drift
upwards by megabytes a minute. The allocator can keep a running total over all threads, and Kineto's events
carry it: where it moves by more than an event's size, another thread was at work.
"""

import ctypes
import math
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from itertools import count

import torch

from memcallbacks.capture import ranks
from memcallbacks.capture.profiler.recordings import DetailedRecording
from memcallbacks.capture.torch_private import c10_log_level, exported
from memcallbacks.events.model import Allocation, Levels, TensorInfo


def follow_other_threads() -> "CrossThreadFrees | None":
    """Start to follow other threads. None in a single process, and where torch keeps no total."""
    if ranks.count() == 1 or c10_log_level().value <= 0:  # at the level INFO, c10 would log each allocation
        return None
    switch = exported(ctypes.c_bool, "libc10", "FLAGS_caffe2_report_cpu_memory_usage")
    return None if switch is None else CrossThreadFrees(switch)


class AllocationRecording(DetailedRecording):
    """Allocations alone, through Kineto. It stands in for the light recording, whose events have no total."""

    def __init__(self) -> None:
        super().__init__(shapes=False, stacks=False)
        torch._C._autograd._enable_record_function(False)

    def close(self) -> None:
        torch.UntypedStorage(1, device="cpu")  # its events read the total at the very end
        torch._C._autograd._enable_record_function(True)
        super().close()

    def cpu_allocations(self) -> list[Allocation]:
        events = super().cpu_allocations()
        # The probe is no part of the user's level, and its total counts as it was before.
        probe = [event for event in events if abs(event.size) == 1][-2:]
        return [e._replace(size=0) if e in probe[1:] else e for e in events if e not in probe[:1]]


@dataclass(slots=True)
class _UnfreedBlock:
    """A block whose free no event reports. It lives on, or another thread frees it after `used_until`."""

    address: int
    size: int
    used_until: float


class CrossThreadFrees:
    """Infers what other threads did from the allocator's running total, which it turns on until `close`."""

    def __init__(self, switch: ctypes.c_bool) -> None:
        self._switch = switch
        self._was_on, self._switch.value = self._switch.value, True
        # Shared memory reports a total of 0, so the true total must never be.
        self._floor: torch.UntypedStorage | None = torch.UntypedStorage(1, device="cpu")
        self._unseen = count(-1, -1)  # addresses for blocks that other threads make
        self._born: set[int] = set()
        self._held = 0  # live bytes that were born since now
        self._foreign = 0  # at most so many of them on other threads
        recording = AllocationRecording()
        recording.close()
        self._total = recording.cpu_allocations()[-1].levels.allocated or 0
        _open.add(self)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self._switch.value, self._floor = self._was_on, None

    def complete(
        self, reported: list[Allocation], tensors: list[TensorInfo], scanned: Container[int]
    ) -> list[Allocation]:
        """One recording's events, in order, with those of other threads put in where the total shows them.

        The frees of older blocks that the scan missed are left out: those never were in the level.
        """
        by_index = _unfreed_blocks(reported, tensors)
        events: list[Allocation] = []
        unfreed: list[_UnfreedBlock] = []
        for index, event in enumerate(reported):
            counts = event.size != 0
            if total := event.levels.allocated:
                gap, self._total = total - event.size - self._total, total
                unseen = self._explain(gap, event.time, unfreed) if gap else []
                events += [Allocation(event.time, event.thread, "cpu", *block, Levels()) for block in unseen]
                counts = counts and (
                    self._follow(event) or event.address in scanned or self._is_foreign(event)
                )
            if index in by_index:
                unfreed.append(by_index[index])
            if counts:
                events.append(event)
        return events

    def _follow(self, event: Allocation) -> bool:
        """Count the event if a recording saw its block born, and say whether one did."""
        if event.size > 0:
            self._born.add(event.address)
        elif event.address in self._born:
            self._born.remove(event.address)
        else:
            return False
        self._held += event.size
        return True

    def _is_foreign(self, free: Allocation) -> bool:
        if -free.size > self._foreign:
            return False
        self._foreign += free.size
        self._held += free.size
        return True

    def _explain(self, gap: int, time: int, unfreed: list[_UnfreedBlock]) -> list[tuple[int, int]]:
        """Addresses and sizes that add up to `gap`. Which blocks died is a guess, but not the sum."""
        gap = max(gap, -self._held)  # any more was in older blocks
        self._held += gap
        if gap > 0:
            self._foreign += gap
            unfreed.append(_UnfreedBlock(next(self._unseen), gap, time))
            return [(unfreed[-1].address, gap)]
        freed = []
        idle = [block for block in unfreed if block.used_until <= time]
        for block in sorted(idle, key=lambda block: (block.size != -gap, -block.used_until)):
            if block.size <= -gap:
                unfreed.remove(block)
                freed.append((block.address, -block.size))
                gap += block.size
        self._foreign = min(self._foreign, self._held)
        return [*freed, (next(self._unseen), gap)] if gap else freed


def _unfreed_blocks(events: list[Allocation], tensors: list[TensorInfo]) -> dict[int, _UnfreedBlock]:
    """The blocks whose free no event reports, by the index of the event that made each."""
    seen_at: dict[int, list[int]] = defaultdict(list)
    for seen in sorted(tensors, key=lambda seen: seen.time):
        seen_at[seen.address].append(seen.time)
    unfreed = {}
    following: dict[int, Allocation] = {}
    for index, event in reversed(list(enumerate(events))):
        after = following.get(event.address)
        if event.size > 0 and (after is None or after.size >= 0):
            times = seen_at.get(event.address, [])
            last = bisect_left(times, after.time if after else math.inf)
            used_until = max([event.time, *times[last - 1 : last]])
            unfreed[index] = _UnfreedBlock(event.address, event.size, used_until)
        following[event.address] = event
    return unfreed


_open: set[CrossThreadFrees] = set()


def _close_all() -> None:
    for frees in list(_open):
        frees.close()


if hasattr(os, "register_at_fork"):  # a loader's worker has no use for it
    os.register_at_fork(after_in_child=_close_all)
