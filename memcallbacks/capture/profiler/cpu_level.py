"""The absolute level of the CPU, whose allocator keeps no count.

It starts from a scan of live storages, and follows back-to-back recordings. The allocator reports no free
for a block that is older than the recordings, so a weak reference notes when each scanned block is freed.
"""

import ctypes
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from memcallbacks.capture.profiler.log_levels import WarningMute
from memcallbacks.capture.profiler.recordings import LightRecording, absorb_first_complaint
from memcallbacks.capture.readings import Reading
from memcallbacks.capture.tensors.blocks import address_field, cpu_blocks, is_allocated
from memcallbacks.capture.tensors.extents import Extents
from memcallbacks.capture.tensors.storages import Part, parts_of
from memcallbacks.events.model import Allocation, Levels, Trace

_SHARED_HEADER = 64  # bytes before the data of some kinds of shared memory
_MOST_ASKED = 1000

_sizes_left_behind: set[int] = set()  # by earlier recordings. Such a block reports its free in a later one


class _Event(NamedTuple):
    """A change of the level. The light recording knows no addresses."""

    time: int
    size: int
    address: int | None = None
    thread: int = 0


class CpuLevel:
    """The CPU's allocated bytes, kept current from one recording to the next."""

    def __init__(self) -> None:
        self.level = 0
        self.is_sure = True  # or else it may be off until the next scan
        self._extents = Extents(self._on_free)
        self._frees: deque[_Event] = deque()
        self._unreported: set[int] = set()  # the addresses of extents whose frees are sure to get no report
        self._movable: dict[weakref.ref[torch.UntypedStorage], tuple[ctypes.c_uint64, int]] = {}
        self._recorded: dict[int, int] = defaultdict(int)  # live blocks that recordings saw born, by size
        self._mute = WarningMute()
        self._exact, self._has_outsiders = True, False

    @property
    def needs_addresses(self) -> bool:
        """Whether scanned blocks may report their frees, which only addresses tell from those of others."""
        return bool(_sizes_left_behind)

    def close(self) -> None:
        _sizes_left_behind.update(size for size, count in self._recorded.items() if count)
        for part in (self._extents, self._frees, self._unreported, self._movable, self._recorded):
            part.clear()
        self._mute.off()

    def rescan(self, tensors: Iterable[torch.Tensor]) -> None:
        """Start afresh, after a time that no recording covered. No profiler may be running."""
        absorb_first_complaint()
        self.close()
        blocks = cpu_blocks(tensors)
        self.level, self.is_sure = int(self._extents.add(blocks)[1].sum()), True
        self._has_outsiders = not blocks.are_allocated.all()
        if len(blocks.owners) > _MOST_ASKED:  # each step asks them where they are, so only the large ones
            blocks = blocks.where(blocks.sizes >= self.level / _MOST_ASKED)
        for owner, address in zip(blocks.owners[:_MOST_ASKED], blocks.addresses.data, strict=False):
            if type(owner) is torch.UntypedStorage:
                self._movable[weakref.ref(owner, self._on_death)] = address_field(owner), address

    def count_external(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count storages that no recording saw born: NumPy's memory, or a batch that another thread made."""
        parts = (part for tensor in tensors for part in parts_of(tensor))
        if new := [part.tensor for part in parts if not self._was_recorded(part)]:
            addresses, sizes = self._extents.add(cpu_blocks(new))
            self._unreported.update(addresses.data)
            self.level += int(sizes.sum())

    def _was_recorded(self, part: Part) -> bool:
        if is_allocated(part.owner):
            return bool(self._recorded.get(part.size))
        sizes = part.size, part.size + _SHARED_HEADER
        return part.owner.is_shared() and any(map(self._recorded.get, sizes))

    def _on_free(self, address: int, size: int) -> None:
        self._frees.append(_Event(time.time_ns(), -size, address))
        self._mute.on()

    def _on_death(self, reference: weakref.ref[torch.UntypedStorage]) -> None:
        if place := self._movable.pop(reference, None):
            self.is_sure &= place[0].value == place[1]

    def _drop_moved(self) -> None:
        """Free the blocks that storages have left, by `resize_` or `share_memory_`. Nothing reports that."""
        if moved := [each for each, (now, then) in self._movable.copy().items() if now.value != then]:
            frees, self._frees = self._frees, deque()
            for reference in moved:
                if self._movable.pop(reference, None) and (storage := reference()) is not None:
                    self._extents.remove(storage)
            # When is unknown. The earliest time keeps the peak a lower bound.
            frees.extendleft(free._replace(time=0) for free in self._frees)
            self._frees, self.is_sure = frees, False

    def follow_allocations(self, allocations: list[Allocation], sample_times: list[int]) -> list[Reading]:
        return self._readings(self._followed(allocations), sample_times)

    def follow_light(
        self, recording: LightRecording, opened_at: int, sample_times: list[int]
    ) -> list[Reading]:
        """One reading for each of the `sample_times`, and one for the end of the recording."""
        sizes = recording.sizes()
        self._drop_moved()
        if sample_times or self._frees:
            timed = zip(recording.times(opened_at), sizes, strict=True)
            events = [_Event(moment, size) for moment, size in timed if size]
            return self._readings(self._with_frees(events), sample_times)
        # The same as above, for the plain step that most are.
        level = peak = self.level
        recorded, exact = self._recorded, True
        for size in sizes:
            if size > 0:
                recorded[size] += 1
                level += size
                if level > peak:
                    peak = level
            elif recorded.get(-size):
                recorded[-size] -= 1
                level += size
            elif size:
                exact = False
        self.level = level
        self._tidy()
        return [Reading(level, peak, exact and self.is_sure)]

    def follow_trace(self, trace: Trace, sample_times: list[int]) -> list[Reading]:
        """The readings from a trace, whose CPU events also get their absolute levels."""
        reported = sorted((each for each in trace.allocations if each.device == "cpu"), key=lambda e: e.time)
        events = self._followed(reported)
        trace.allocations = [event for event in trace.allocations if event.device != "cpu"]
        level, main_thread = self.level, trace.spans[0].thread if trace.spans else 0
        began = min((each.start for each in trace.spans), default=1) - 1
        trace.start["cpu"] = Levels(level, level, level)
        for moment, size, address, thread in events:
            level += size
            levels = Levels(level, level, level)
            trace.allocations.append(
                Allocation(moment or began, thread or main_thread, "cpu", address or 0, size, levels)
            )
        return self._readings(events, sample_times)

    def _followed(self, reported: list[Allocation]) -> list[_Event]:
        self._drop_moved()
        # A storage that was resized and has come back to its address still seems to be there.
        self.is_sure &= not any(self._extents.covers(event.address) for event in reported)
        return self._with_frees([_Event(e.time, e.size, e.address, e.thread) for e in reported])

    def _with_frees(self, reported: list[_Event]) -> list[_Event]:
        """The events that change the level: with scanned blocks' frees, and without those of unknown ones."""
        events: list[_Event] = []
        frees, recorded = self._frees, self._recorded
        # A scanned block that was born under an earlier recording also reports its free: it must count once.
        # Where events have addresses, the first at a scanned block's is its free, or shows that it is gone.
        freeing = {free.address: free for free in list(frees)}
        gone: set[_Event] = set()

        def end(free: _Event, moment: int) -> None:
            if free not in gone:
                gone.add(free)
                events.append(free._replace(time=moment))

        for event in reported:
            free = None
            while frees and frees[0].time <= event.time:
                free = frees.popleft()
                end(free, free.time)
            if event.address and (older := freeing.pop(event.address, None)):
                end(older, event.time)
                if event.size < 0:
                    continue
            if event.size > 0:
                recorded[event.size] += 1
            elif free and event.address is None and self._is_report_of(free, event):
                continue
            elif recorded.get(-event.size):
                recorded[-event.size] -= 1
            else:  # the scan missed it, so the level was too low until now
                self._exact &= free is not None
                continue
            events.append(event)
        while frees:
            free = frees.popleft()
            end(free, free.time)
        self._unreported.difference_update(free.address for free in gone)
        return events

    def _is_report_of(self, free: _Event, event: _Event) -> bool:
        """Whether a free with no address, which comes right after a scanned block's end, is that block's."""
        is_alike = free.size - event.size in (0, _SHARED_HEADER)
        # Shared memory always reports. So does any block at an address that an earlier recording has seen.
        may_be = (is_alike and self._has_outsiders) or -event.size in _sizes_left_behind
        if not may_be or free.address in self._unreported:
            return False
        if self._recorded.get(-event.size):  # it may as well be another block's
            self.is_sure = False
            return is_alike
        return True

    def _readings(self, events: list[_Event], sample_times: list[int]) -> list[Reading]:
        readings: list[Reading] = []
        peak, exact = self.level, self._exact and self.is_sure
        for event in [*events, _Event(2**63, 0)]:
            while len(readings) < len(sample_times) and sample_times[len(readings)] < event.time:
                readings.append(Reading(self.level, peak, exact))
                peak = self.level
            self.level += event.size
            peak = max(peak, self.level)
        readings.append(Reading(self.level, peak, exact))
        self._tidy()
        return readings

    def _tidy(self) -> None:
        self._exact = True
        self._mute.off()
        if len(self._recorded) > 10_000:  # varying shapes would make it grow for ever
            self._recorded = defaultdict(int, {size: n for size, n in self._recorded.items() if n})
