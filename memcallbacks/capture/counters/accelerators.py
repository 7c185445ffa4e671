"""The counters of the accelerators in use. Reading them makes no context and waits for nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from memcallbacks.capture.counters.backends import EXPANDABLE, RESET_CALLS, Backend, Counters, Cuda, backends
from memcallbacks.capture.counters.cuda_history import AllocatorHistory, add_history
from memcallbacks.capture.counters.nvml import Driver
from memcallbacks.capture.patch import intercept
from memcallbacks.capture.readings import PROCESS, UNKNOWN, HighWater, Reading, Sample
from memcallbacks.errors import WarnOnce
from memcallbacks.events.history import held_blocks
from memcallbacks.events.model import Levels, Trace
from memcallbacks.events.orphans import count_levels, infer_addresses
from memcallbacks.events.workspaces import DEFAULT_SIZE, Workspaces
from memcallbacks.options import Options

_workspaces = Workspaces()  # they last as long as the process, so a later fit needs what an earlier one saw


@dataclass
class _Device:
    """One accelerator in use, and what its counters showed before."""

    name: str
    index: int
    backend: Backend
    total: Reading
    gauges: dict[str, HighWater] = field(default_factory=lambda: defaultdict(HighWater))

    def reset_peaks(self) -> None:
        self.backend.reset_peaks(self.index)
        for gauge in self.gauges.values():
            gauge.mark = gauge.level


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
        self._is_resetting = False
        self._cleanup = ExitStack()
        self._cleanup.callback(self._driver.close)
        self._cleanup.callback(self._history.end)
        for name in RESET_CALLS:
            if self._backends and hasattr(torch._C, name):
                self._cleanup.callback(intercept(torch._C, name, self._keep_peaks))

    @property
    def _cuda(self) -> Cuda | None:
        return next((backend for backend in self._backends if isinstance(backend, Cuda)), None)

    @property
    def traceable(self) -> list[str]:
        """The devices whose allocators report their events."""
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
        for device, counters in self._look(backend):
            if self._reset_peaks:
                self._is_resetting = True
                device.reset_peaks()
                self._is_resetting = False
            sample.update({(device.name, name): Reading(level) for name, level in counters.extras.items()})
            sample.update({(device.name, name): gauge.reading() for name, gauge in device.gauges.items()})
            sample[device.name, "device_total"] = device.total
            if isinstance(backend, Cuda):
                for name, reading in self._driver.read(device.index, device.gauges["reserved"].level).items():
                    sample[device.name, name] = reading
                if (PROCESS, "pinned") not in sample:
                    sample[PROCESS, "pinned"] = Reading(backend.pinned_bytes())

    def _look(self, backend: Backend) -> Iterator[tuple[_Device, Counters]]:
        """Bring the gauges of each device in use up to date, and give it with its counters."""
        for index in backend.indices():
            device = self._watched.get((backend.kind, index))
            if device is None and self._wanted is not None and f"{backend.kind}:{index}" not in self._wanted:
                continue
            counters = backend.counters(index)
            if device or counters.show_use:
                device = device or self._watch(backend, index)
                for name, (level, mark) in counters.levels.items():
                    device.gauges[name].see(level, mark)
                yield device, counters

    def _watch(self, backend: Backend, index: int) -> _Device:
        device = _Device(f"{backend.kind}:{index}", index, backend, Reading(backend.total_bytes(index)))
        self._watched[backend.kind, index] = device
        self.devices = [self._watched[key].name for key in sorted(self._watched)]
        if backend.shortfall:
            self._warn_once("allocator", backend.shortfall)
        if not (isinstance(backend, Cuda) and self._driver.add(index)) and self._wants_driver_peak:
            self._warn_once(
                "driver", f"driver_peak=True needs NVIDIA's NVML, which does not answer for {device.name}."
            )
        return device

    def _keep_peaks(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Read the marks on both sides of someone else's reset, so that it costs the step no peak."""
        if self._is_resetting:
            return reset(*args, **kwargs)
        devices = []
        with suppress(Exception):
            devices = [device for backend in self._backends for device, _ in self._look(backend)]
        result = reset(*args, **kwargs)
        with suppress(Exception):
            for device in devices:
                for name, (_, mark) in device.backend.counters(device.index).levels.items():
                    device.gauges[name].mark = mark
        return result

    def begin_history(self) -> None:
        """Turn the allocator's history on for a step that is to be traced."""
        if self._history and self._has_allocator():
            with self._guarding_history():
                self._history.begin()

    def end_history(self) -> None:
        if self._history:
            with self._guarding_history():
                self._history.end()

    def _has_allocator(self) -> bool:
        return bool((cuda := self._cuda) and cuda.reports_events and torch.cuda.is_initialized())

    def complete(self, trace: Trace, *, is_recent: bool) -> None:
        """Add what no engine knows. The allocator's own account helps only if the step `is_recent`."""
        self._keep_traceable(trace)
        count_levels(trace)
        if is_recent and self._history and self._has_allocator():
            with self._guarding_history():
                if snapshot := self._history.snapshot():
                    self._add_snapshot(trace, snapshot)
        infer_addresses(trace)
        if any(device.startswith("cuda") for device in trace.start):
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

    @contextmanager
    def _guarding_history(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            history, self._history = self._history, None
            with suppress(Exception):
                if history:
                    history.end()
            self._warn_once(
                "history", f"the allocator's history cannot be read ({error!r}), so ops have no active bytes."
            )

    def close(self) -> None:
        self._cleanup.close()
