"""The counters of the accelerators in use. Reading them makes no context and waits for nothing."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from memcallbacks.capture.counters.backends import EXPANDABLE, Backend, Counters, Cuda, backends
from memcallbacks.capture.counters.cuda_history import AllocatorHistory, add_history
from memcallbacks.capture.counters.nvml import Driver
from memcallbacks.capture.patch import intercept
from memcallbacks.capture.readings import PROCESS, UNKNOWN, HighWater, Reading, Sample
from memcallbacks.errors import WarnOnce
from memcallbacks.events.history import held_blocks
from memcallbacks.events.model import Levels, Trace
from memcallbacks.events.workspaces import DEFAULT_SIZE, Workspaces
from memcallbacks.options import Options

_workspaces = Workspaces()  # they last as long as the process, so a later fit needs what an earlier one saw


@dataclass
class _Device:
    """One accelerator in use, and what its counters showed before."""

    name: str
    index: int
    total: Reading
    was_reset: bool = False
    high_water: dict[str, HighWater] = field(default_factory=lambda: defaultdict(HighWater))
    levels: dict[str, int] = field(default_factory=dict)  # at the last reading
    marks: dict[str, int] = field(default_factory=dict)  # the peaks that the user has reset since then

    def readings(self, counters: Counters) -> Sample:
        sample = {(self.name, name): Reading(level) for name, level in counters.extras.items()}
        sample[self.name, "device_total"] = self.total
        for name, (level, mark) in counters.levels.items():
            if mark is None:
                reading = Reading(level, max(level, self.levels.get(name, 0)), False)
            else:
                mark = max(mark, self.marks.pop(name, 0))
                reading = self.high_water[name].reading(level, mark, was_reset=self.was_reset)
            sample[self.name, name], self.levels[name] = reading, level
        return sample


class AcceleratorMeter:
    """Reads the allocated, active and reserved bytes of each device, and the driver's figures."""

    def __init__(self, options: Options, *, reset_peaks: bool, warn_once: WarnOnce) -> None:
        self.devices: list[str] = []  # those seen in use so far
        self._wanted, self._wants_driver_peak = options.devices, options.driver_peak
        self._reset_peaks, self._warn_once = reset_peaks, warn_once
        kinds = None if options.devices is None else {name.partition(":")[0] for name in options.devices}
        self._backends = [backend for backend in backends() if kinds is None or backend.kind in kinds]
        self._watched: dict[tuple[str, int], _Device] = {}
        self._driver = Driver(sample_peaks=options.driver_peak)
        self._history: AllocatorHistory | None = AllocatorHistory(warn_once)
        self._has_history = self._is_resetting = False
        self._cleanup = ExitStack()
        self._cleanup.callback(self._driver.close)
        self._cleanup.callback(self._history.end)

    @property
    def _cuda(self) -> Cuda | None:
        return next((backend for backend in self._backends if isinstance(backend, Cuda)), None)

    @property
    def traceable(self) -> list[str]:
        """The devices whose allocators report to the profiler."""
        kinds = tuple(backend.kind for backend in self._backends if backend.reports_events)
        return [device for device in self.devices if device.startswith(kinds)]

    def read(self) -> Sample:
        sample: Sample = {}
        for backend in self._backends:
            try:
                self._read_backend(backend, sample)
            except Exception as error:  # such as a pluggable allocator, which keeps no counters
                self._backends = [other for other in self._backends if other is not backend]
                self._warn_once(
                    backend.kind, f"{backend.kind} memory cannot be read ({error}), so it is left out."
                )
        for device in self.devices:
            sample.setdefault((device, "allocated"), UNKNOWN)
        return sample

    def _read_backend(self, backend: Backend, sample: Sample) -> None:
        for index in backend.indices():
            device = self._watched.get((backend.kind, index))
            if device is None and self._wanted is not None and f"{backend.kind}:{index}" not in self._wanted:
                continue
            counters = backend.counters(index)
            if device is None:
                if not counters.show_use:
                    continue
                device = self._watch(backend, index)
            if self._reset_peaks:
                self._is_resetting = True
                backend.reset_peaks(index)
                self._is_resetting = False
            sample.update(device.readings(counters))
            device.was_reset = self._reset_peaks
            if isinstance(backend, Cuda):
                for name, reading in self._driver.read(index, device.levels["reserved"]).items():
                    sample[device.name, name] = reading
                if (PROCESS, "pinned") not in sample:
                    sample[PROCESS, "pinned"] = Reading(backend.pinned_bytes())

    def _watch(self, backend: Backend, index: int) -> _Device:
        device = _Device(f"{backend.kind}:{index}", index, Reading(backend.total_bytes(index)))
        is_cuda = isinstance(backend, Cuda)
        if is_cuda and self._reset_peaks and not any(kind == "cuda" for kind, _ in self._watched):
            self._cleanup.callback(intercept(torch._C, "_cuda_resetPeakMemoryStats", self._keep_peaks))
        self._watched[backend.kind, index] = device
        self.devices = [self._watched[key].name for key in sorted(self._watched)]
        if backend.shortfall:
            self._warn_once("allocator", backend.shortfall)
        if not (is_cuda and self._driver.add(index)) and self._wants_driver_peak:
            self._warn_once(
                "driver", f"driver_peak=True needs NVIDIA's NVML, which does not answer for {device.name}."
            )
        return device

    def _keep_peaks(self, reset: Callable[[int], Any], index: int) -> Any:
        """Note the peaks so far, as someone else is about to reset the counters within a step."""
        if not self._is_resetting and (device := self._watched.get(("cuda", index))) and (cuda := self._cuda):
            with suppress(Exception):
                for name, (_, mark) in cuda.counters(index).levels.items():
                    device.marks[name] = max(mark or 0, device.marks.get(name, 0))
        return reset(index)

    def begin_trace(self) -> None:
        """Turn the allocator's history on for the detailed recording that is about to open."""
        cuda = self._cuda
        if self._history and cuda and cuda.reports_events and torch.cuda.is_initialized():
            try:
                self._history.begin()
                self._has_history = True
            except Exception as error:
                self._lose_history(error)

    def end_trace(self, trace: Trace | None) -> None:
        """Add what the profiler cannot know to the trace, which is None if it was lost."""
        had_history, self._has_history = self._has_history, False
        if trace:
            self._keep_traceable(trace)
        if had_history and self._history:
            try:
                if trace and (snapshot := self._history.snapshot()):
                    self._add_snapshot(trace, snapshot)
                self._history.end()
            except Exception as error:
                self._lose_history(error)
        if trace and any(device.startswith("cuda") for device in trace.start):
            _workspaces.mark(trace)

    def _keep_traceable(self, trace: Trace) -> None:
        """Drop the devices that report no events, whose ops would all seem to allocate nothing."""
        reported, traceable = {event.device for event in trace.allocations}, self.traceable
        for device in self.devices:
            # Whether XPU's allocator reports depends on the release.
            if device not in traceable or (device.startswith("xpu") and device not in reported):
                trace.start.pop(device, None)
            elif trace.start.get(device) == Levels():  # first used in this step
                trace.start[device] = Levels(0, 0, 0)

    def _add_snapshot(self, trace: Trace, snapshot: dict[str, Any]) -> None:
        segments, histories = snapshot["segments"], snapshot["device_traces"]
        for (kind, index), device in self._watched.items():
            if kind == "cuda" and device.name in trace.start:
                blocks = [block for block in held_blocks(segments) if block.device == index]
                add_history(trace, device.name, histories[index] if index < len(histories) else [], blocks)
                known = _workspaces.sizes
                _workspaces.sizes = {place: known[place] for place in known if place[0] != device.name} | {
                    (device.name, block.address): block.size
                    for block in blocks
                    if block.requested == DEFAULT_SIZE
                    or known.get((device.name, block.address)) == block.size
                }
        if any(segment.get("is_expandable") for segment in segments) and (cuda := self._cuda):
            cuda.is_expandable = True
            self._warn_once("allocator", EXPANDABLE)
        if any(tuple(segment.get("segment_pool_id", ())) not in ((), (0, 0)) for segment in segments):
            self._warn_once(
                "graphs",
                "CUDA graphs or other private memory pools are in use. A graph's replay allocates nothing, "
                "so its ops are missing from traces, and its memory is in reserved bytes, not in allocated.",
            )

    def _lose_history(self, error: Exception) -> None:
        history, self._history = self._history, None
        with suppress(Exception):
            if history:
                history.end()
        self._warn_once(
            "history", f"the allocator's history cannot be read ({error!r}), so ops have no active bytes."
        )

    def close(self) -> None:
        self._cleanup.close()
