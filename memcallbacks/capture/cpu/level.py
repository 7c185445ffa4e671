"""The absolute level of the CPU, whose allocator keeps no count.

It starts from a census of live storages and follows back-to-back recordings. The allocator reports no free
for a block that is older than the recordings, so each census block has a weak reference that notes its death.
"""

import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from memcallbacks.capture.cpu.other_threads import Totals, TotalsRecording, start_totals
from memcallbacks.capture.profiler.log_levels import UnknownFreeMute
from memcallbacks.capture.profiler.recordings import LightRecording, absorb_first_complaint
from memcallbacks.capture.readings import Gauge
from memcallbacks.capture.tensors.scan import all_tensors, storages_of
from memcallbacks.events.model import Allocation, Levels, Sighting, Trace

_SAME_FREE_NS = 1_000_000  # the allocator's report of a census block's free follows its death at once
_SHARED_HEADER = 64  # bytes before the data of some kinds of shared memory


class _Event(NamedTuple):
    time: int
    size: int
    address: int | None = None
    thread: int = 0


class _Counted(weakref.ref):  # type: ignore[type-arg]
    """A storage that is in the level without an allocation event. A `twin` may have had one as well."""

    __slots__ = ("address", "size", "twin")
    address: int
    size: int
    twin: bool


class CpuLedger:
    def __init__(self) -> None:
        self.level = 0
        self._counted: dict[int, _Counted] = {}
        self._deaths: deque[tuple[int, _Counted]] = deque()
        self._recorded: dict[int, int] = defaultdict(int)  # live blocks that recordings saw born, by size
        self._mute = UnknownFreeMute()
        self._exact = True
        self._totals: Totals | None = None

    @property
    def light_recording(self) -> type[LightRecording | TotalsRecording]:
        """The kind of recording that an untraced step needs."""
        return TotalsRecording if self._totals else LightRecording

    def close(self) -> None:
        if self._totals:
            self._totals.close()
            self._totals = None
        self._counted.clear()
        self._deaths.clear()
        self._mute.off()

    def recount(self, known: Iterable[torch.Tensor]) -> None:
        """Start afresh, after a time that no recording covered. No profiler may be running."""
        absorb_first_complaint()
        self.close()
        self._recorded.clear()
        self.level = 0
        self.adopt(all_tensors())
        self.adopt(known)
        self._totals = start_totals()

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count storages that no recording saw born: NumPy's memory, or a batch that another thread made."""
        for tensor in tensors:
            for _, storage in storages_of(tensor):
                if storage.device.type != "cpu" or storage.data_ptr() in self._counted:
                    continue
                size, shared = storage.nbytes(), storage.is_shared()
                if self._totals and storage.resizable() and not shared:
                    continue  # the allocator made it, so it is in the total
                twin = bool(
                    self._recorded.get(size) or (shared and self._recorded.get(size + _SHARED_HEADER))
                )
                if not (twin and (shared or storage.resizable())):
                    counted = _Counted(storage, self._died)
                    counted.address, counted.size, counted.twin = storage.data_ptr(), size, twin
                    self._counted[counted.address] = counted
                    self.level += size

    def drop_resized(self) -> None:
        self.level += sum(event.size for event in self._resized())

    def _resized(self) -> list[_Event]:
        """A storage that is resized in place, as FSDP's are, lets go of its block unreported and lives on."""
        moved = [
            counted
            for counted in list(self._counted.values())
            if (storage := counted()) is not None and storage.data_ptr() != counted.address
        ]
        return [_Event(time.time_ns(), -self._counted.pop(each.address).size, each.address) for each in moved]

    def _died(self, counted: _Counted) -> None:
        if self._counted.get(counted.address) is counted:
            self._deaths.append((time.time_ns(), self._counted.pop(counted.address)))
            self._mute.on()

    def follow_allocations(self, allocations: list[Allocation], cuts: list[int]) -> list[Gauge]:
        return self._gauges(self._followed(allocations, []), cuts)

    def follow_light(self, recording: LightRecording, opened_at: int, cuts: list[int]) -> list[Gauge]:
        """One gauge for each piece of the recording: those that end at `cuts`, and the rest."""
        sizes = recording.sizes()
        if cuts or self._deaths:
            events = [
                _Event(*pair) for pair in zip(recording.times(opened_at), sizes, strict=True) if pair[1]
            ]
            return self._gauges(self._with_deaths(events), cuts)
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
        return [Gauge(level, peak, exact)]

    def follow_trace(self, trace: Trace, cuts: list[int]) -> list[Gauge]:
        """The same for a detailed recording, whose CPU events get their absolute levels."""
        reported = sorted(
            (event for event in trace.allocations if event.device == "cpu"), key=lambda e: e.time
        )
        events = self._followed(reported, trace.sightings)
        trace.allocations = [event for event in trace.allocations if event.device != "cpu"]
        level, main_thread = self.level, trace.spans[0].thread if trace.spans else 0
        trace.start["cpu"] = Levels(level, level, level)
        for moment, size, address, thread in events:
            level += size
            levels = Levels(level, level, level)
            trace.allocations.append(
                Allocation(moment, thread or main_thread, "cpu", address or 0, size, levels)
            )
        return self._gauges(events, cuts)

    def _followed(self, reported: list[Allocation], sightings: list[Sighting]) -> list[_Event]:
        if self._totals:
            census = {*self._counted, *(counted.address for _, counted in list(self._deaths))}
            reported = self._totals.complete(reported, sightings, census)
        events = self._with_deaths([_Event(e.time, e.size, e.address, e.thread) for e in reported])
        if resized := self._resized():
            self._exact = False  # when it happened is unknown
        return events + resized

    def _with_deaths(self, reported: list[_Event]) -> list[_Event]:
        """What truly changes the level: with the census's deaths, and without frees that it never held."""
        events: list[_Event] = []
        deaths, recorded = self._deaths, self._recorded
        # A census block that was born under an earlier recording also reports its free: it must count once.
        # Where events have addresses, the first at a census block's is its free, or shows that it is gone.
        dying = {counted.address: counted for _, counted in list(deaths)}
        gone: dict[int, _Counted] = {}

        def end(counted: _Counted, moment: int) -> None:
            if id(counted) not in gone:
                gone[id(counted)] = counted
                events.append(_Event(moment, -counted.size, counted.address))

        for event in reported:
            death = None
            while deaths and deaths[0][0] <= event.time:
                death = deaths.popleft()
                end(death[1], death[0])
            # One whose storage lives on was resized.
            if event.address and (
                older := dying.pop(event.address, None) or self._counted.pop(event.address, None)
            ):
                end(older, event.time)
                if event.size < 0:
                    continue
            if event.size > 0:
                recorded[event.size] += 1
            elif death and event.address is None and _is_free_of(event, *death):
                continue
            elif recorded.get(-event.size):
                recorded[-event.size] -= 1
            elif (
                not self._totals
            ):  # from before the census: if that missed it, the level was too low until now
                self._exact &= death is not None
                continue
            events.append(event)
        while deaths:
            moment, counted = deaths.popleft()
            end(counted, moment)
        return events

    def _gauges(self, events: list[_Event], cuts: list[int]) -> list[Gauge]:
        gauges: list[Gauge] = []
        peak = self.level
        for event in [*events, _Event(2**63, 0)]:
            while len(gauges) < len(cuts) and cuts[len(gauges)] < event.time:
                gauges.append(Gauge(self.level, peak, self._exact))
                peak = self.level
            self.level += event.size
            peak = max(peak, self.level)
        gauges.append(Gauge(self.level, peak, self._exact))
        self._tidy()
        return gauges

    def _tidy(self) -> None:
        self._exact = True
        self._mute.off()
        if len(self._recorded) > 10_000:  # varying shapes would make it grow for ever
            self._recorded = defaultdict(
                int, {size: count for size, count in self._recorded.items() if count}
            )


def _is_free_of(event: _Event, died_at: int, counted: _Counted) -> bool:
    """Without addresses, the signs are its size and its time."""
    return not counted.twin and event.size == -counted.size and event.time - died_at < _SAME_FREE_NS
