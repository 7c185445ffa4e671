"""The absolute level of the CPU, whose allocator keeps no count.

It starts from a scan of live storages, and follows back-to-back recordings. The allocator reports no free
for a block that is older than the recordings, so a weak reference notes when each scanned block is freed.
"""

import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from memcallbacks.capture.profiler.log_levels import UnknownFreeMute
from memcallbacks.capture.profiler.recordings import LightRecording, absorb_first_complaint
from memcallbacks.capture.readings import Reading
from memcallbacks.capture.tensors.scan import SHARED_HEADER, all_tensors, storages_of
from memcallbacks.events.model import Allocation, Levels, Trace

_SAME_FREE_NS = 1_000_000  # the allocator's report of a scanned block's free follows ours at once


class _Event(NamedTuple):
    """A change of the level. The light recording knows no addresses."""

    time: int
    size: int
    address: int | None = None
    thread: int = 0


class _Counted(weakref.ref):  # type: ignore[type-arg]
    """A storage that is in the level without an allocation event, though it may have had one as well."""

    __slots__ = ("address", "maybe_recorded", "size")
    address: int
    size: int
    maybe_recorded: bool


class CpuLevel:
    """The CPU's allocated bytes, kept current from one recording to the next."""

    def __init__(self) -> None:
        self.level = 0
        self._counted: dict[int, _Counted] = {}
        self._frees: deque[tuple[int, _Counted]] = deque()
        self._recorded: dict[int, int] = defaultdict(int)  # live blocks that recordings saw born, by size
        self._mute = UnknownFreeMute()
        self._exact = True

    def close(self) -> None:
        self._counted.clear()
        self._frees.clear()
        self._mute.off()

    def rescan(self, known: Iterable[torch.Tensor]) -> None:
        """Start afresh, after a time that no recording covered. No profiler may be running."""
        absorb_first_complaint()
        self.close()
        self._recorded.clear()
        self.level = 0
        self.count_external(all_tensors())
        self.count_external(known)

    def count_external(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count storages that no recording saw born: NumPy's memory, or a batch that another thread made."""
        for tensor in tensors:
            for _, storage in storages_of(tensor):
                if storage.device.type != "cpu" or storage.data_ptr() in self._counted:
                    continue
                size, shared = storage.nbytes(), storage.is_shared()
                sizes = (size, size + SHARED_HEADER) if shared else (size,)
                maybe_recorded = any(map(self._recorded.get, sizes))
                if not (maybe_recorded and (shared or storage.resizable())):
                    counted = _Counted(storage, self._on_free)
                    counted.address, counted.size = storage.data_ptr(), size
                    counted.maybe_recorded = maybe_recorded
                    self._counted[counted.address] = counted
                    self.level += size

    def drop_resized(self) -> None:
        self.level += sum(event.size for event in self._resized())

    def _resized(self) -> list[_Event]:
        """The frees of storages that were resized in place, as FSDP's are. The allocator reports none."""
        storages = [(each, each()) for each in list(self._counted.values())]
        moved = [
            each for each, storage in storages if storage is not None and storage.data_ptr() != each.address
        ]
        return [_Event(time.time_ns(), -self._counted.pop(each.address).size, each.address) for each in moved]

    def _on_free(self, counted: _Counted) -> None:
        if self._counted.get(counted.address) is counted:
            self._frees.append((time.time_ns(), self._counted.pop(counted.address)))
            self._mute.on()

    def follow_allocations(self, allocations: list[Allocation], sample_times: list[int]) -> list[Reading]:
        return self._readings(self._followed(allocations), sample_times)

    def follow_light(
        self, recording: LightRecording, opened_at: int, sample_times: list[int]
    ) -> list[Reading]:
        """One reading for each of the `sample_times`, and one for the end of the recording."""
        sizes = recording.sizes()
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
        return [Reading(level, peak, exact)]

    def follow_trace(self, trace: Trace, sample_times: list[int]) -> list[Reading]:
        """The readings from a trace, whose CPU events also get their absolute levels."""
        reported = sorted((each for each in trace.allocations if each.device == "cpu"), key=lambda e: e.time)
        events = self._followed(reported)
        trace.allocations = [event for event in trace.allocations if event.device != "cpu"]
        level, main_thread = self.level, trace.spans[0].thread if trace.spans else 0
        trace.start["cpu"] = Levels(level, level, level)
        for moment, size, address, thread in events:
            level += size
            levels = Levels(level, level, level)
            trace.allocations.append(
                Allocation(moment, thread or main_thread, "cpu", address or 0, size, levels)
            )
        return self._readings(events, sample_times)

    def _followed(self, reported: list[Allocation]) -> list[_Event]:
        events = self._with_frees([_Event(e.time, e.size, e.address, e.thread) for e in reported])
        if resized := self._resized():
            self._exact = False  # when it happened is unknown
        return events + resized

    def _with_frees(self, reported: list[_Event]) -> list[_Event]:
        """The events that change the level: with scanned blocks' frees, and without those of unknown ones."""
        events: list[_Event] = []
        frees, recorded = self._frees, self._recorded
        # A scanned block that was born under an earlier recording also reports its free: it must count once.
        # Where events have addresses, the first at a scanned block's is its free, or shows that it is gone.
        freeing = {counted.address: counted for _, counted in list(frees)}
        gone: dict[int, _Counted] = {}

        def end(counted: _Counted, moment: int) -> None:
            if id(counted) not in gone:
                gone[id(counted)] = counted
                events.append(_Event(moment, -counted.size, counted.address))

        for event in reported:
            free = None
            while frees and frees[0][0] <= event.time:
                free = frees.popleft()
                end(free[1], free[0])
            # One whose storage lives on was resized.
            if event.address and (
                older := freeing.pop(event.address, None) or self._counted.pop(event.address, None)
            ):
                end(older, event.time)
                if event.size < 0:
                    continue
            if event.size > 0:
                recorded[event.size] += 1
            elif free and event.address is None and _is_free_of(event, *free):
                continue
            elif recorded.get(-event.size):
                recorded[-event.size] -= 1
            else:  # the scan missed it, so the level was too low until now
                self._exact &= free is not None
                continue
            events.append(event)
        while frees:
            moment, counted = frees.popleft()
            end(counted, moment)
        return events

    def _readings(self, events: list[_Event], sample_times: list[int]) -> list[Reading]:
        readings: list[Reading] = []
        peak = self.level
        for event in [*events, _Event(2**63, 0)]:
            while len(readings) < len(sample_times) and sample_times[len(readings)] < event.time:
                readings.append(Reading(self.level, peak, self._exact))
                peak = self.level
            self.level += event.size
            peak = max(peak, self.level)
        readings.append(Reading(self.level, peak, self._exact))
        self._tidy()
        return readings

    def _tidy(self) -> None:
        self._exact = True
        self._mute.off()
        if len(self._recorded) > 10_000:  # varying shapes would make it grow for ever
            self._recorded = defaultdict(int, {size: n for size, n in self._recorded.items() if n})


def _is_free_of(event: _Event, freed_at: int, counted: _Counted) -> bool:
    """Whether an event with no address is a scanned block's free, judged by its size and its time."""
    is_alike = event.size == -counted.size and event.time - freed_at < _SAME_FREE_NS
    return is_alike and not counted.maybe_recorded
