"""Takes the samples of one fit: counters at each end of a step, and the recordings between them."""

import ctypes
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from memcallbacks.capture.counters.accelerators import AcceleratorMeter
from memcallbacks.capture.counters.process import RSS, process_meters
from memcallbacks.capture.cpu.level import CpuLevel
from memcallbacks.capture.profiler.event_tree import TooManyEvents
from memcallbacks.capture.profiler.recordings import DetailedRecording, LightRecording, check_private_calls
from memcallbacks.capture.profiler.slot import ProfilerSlot
from memcallbacks.capture.readings import UNKNOWN, Reading, Sample
from memcallbacks.capture.tensors.models import Named, TrackedModels
from memcallbacks.capture.tensors.scan import tensors_in
from memcallbacks.errors import WarnOnce
from memcallbacks.events.model import Levels, Trace
from memcallbacks.options import Options
from memcallbacks.units import MIB

CPU = ("cpu", "allocated")

_FREE_RESCANS, _RESCAN_SHARE = 10, 0.05  # a scan is slow, and a profiler may interrupt every step
_COUNTERS_ONLY = "so this run has only counters: no traces or CPU levels"
_WORTH_TRIMMING = 8 * MIB


class Sampler:
    """Reads all meters and recordings, and hands each sample to `on_sample`, in order."""

    def __init__(
        self,
        options: Options,
        tracked: TrackedModels,
        on_sample: Callable[[Sample], None],
        warn_once: WarnOnce,
    ) -> None:
        self.latest: Sample = {}
        self._can_trace = True
        self._options, self._tracked = options, tracked
        self._on_sample, self._warn_once = on_sample, warn_once
        self._pending: list[tuple[int, Sample, Callable[[], None]]] = []
        self._opened_at = 0
        self._cpu_is_current = False
        self._rescans, self._next_rescan_at = 0, 0.0
        self._trace: Trace | None = None  # begun and not yet ended
        self._slot: ProfilerSlot | None = None

        # Two trackers would reset each other's peaks, so the second leaves all that is shared alone.
        self._is_second = ProfilerSlot.installed is not None
        reset = options.reset_peaks and not self._is_second
        with ExitStack() as stack:
            self._process = process_meters(reset_peaks=reset, python_heap=options.python_heap)
            self._accelerators = AcceleratorMeter(options, reset_peaks=reset, warn_once=warn_once)
            self._cpu = CpuLevel()
            for meter in (*self._process, self._accelerators):
                stack.callback(meter.close)
            stack.callback(self._cpu.close)
            if self._is_second:
                warn_once("second", f"another tracker is running, {_COUNTERS_ONLY}, and no exact peaks.")
            elif missing := check_private_calls():
                warn_once("private", f"this torch lacks {missing}, {_COUNTERS_ONLY}.")
            else:
                self._slot = ProfilerSlot(self._paused)
                stack.callback(self._slot.uninstall)
            self._parameter_devices = tracked.parameter_devices()
            self.close = stack.pop_all().close

    @property
    def devices(self) -> list[str]:
        return ["cpu", *self._accelerators.devices] if self._watches_cpu() else self._accelerators.devices

    def _watches_cpu(self) -> bool:
        if self._options.devices is not None:
            return "cpu" in self._options.devices
        return not self._accelerators.devices or "cpu" in self._parameter_devices

    def _has_events(self) -> bool:
        """Whether a trace would hold allocations. MPS and cudaMallocAsync report none."""
        awaited = bool(self._options.devices) and not self.devices  # it may first be used in this step
        return self._watches_cpu() or bool(self._accelerators.traceable) or awaited

    def review_devices(self) -> None:
        """Find the models' devices anew, as they may have moved since the fit began."""
        self._parameter_devices = self._tracked.parameter_devices()

    def _paused(self) -> None:
        self._warn_once(
            "profiler",
            "your own profiler is running and only one can, so memcallbacks pauses while it does. "
            "Those steps have no operator trace, and their CPU tensor figures are null.",
        )

    def _read(self) -> Sample:
        sample = self._accelerators.read()
        for meter in self._process:
            sample.update(meter.read())
        if self._is_second:
            sample = {key: reading._replace(exact=False) for key, reading in sample.items()}
        return sample

    def sample_now(self, then: Callable[[], None]) -> None:
        """Take a sample with the recording open.

        When that closes, the sample is handed on and `then` runs.
        """
        self._pending.append((time.time_ns(), self._read(), then))

    @contextmanager
    def between_recordings(self, *, discard_trace: bool = False) -> Iterator[Trace | None]:
        """Close the recording, hand on its samples, and give its trace, if any. Reopen after the block."""
        collecting = gc.isenabled()
        gc.disable()  # a tensor that the collector freed now would be freed in no recording
        try:
            was_tracing = self._trace is not None
            yield self._close_recording(discard_trace)
            self._reopen(was_tracing)
        finally:
            if collecting:
                gc.enable()

    def _close_recording(self, discard_trace: bool) -> Trace | None:
        sample = self._read()  # before closing, which takes memory of its own
        recording = self._slot.close() if self._slot else None
        pending, self._pending = self._pending, []
        times = [moment for moment, _, _ in pending]
        trace = self._end_trace(None if discard_trace else recording) if self._trace else None
        readings = None
        if self._cpu_is_current and trace:
            readings = self._cpu.follow_trace(trace, times)
        elif self._cpu_is_current and isinstance(recording, LightRecording):
            readings = self._cpu.follow_light(recording, self._opened_at, times)
        elif self._cpu_is_current and isinstance(recording, DetailedRecording):
            with self.falling_back_to_counters():
                readings = self._cpu.follow_allocations(recording.cpu_allocations(), times)
        self._cpu_is_current = readings is not None
        if trace:
            self._make_peaks_exact(trace, sample, bool(pending))

        watches_cpu = self._watches_cpu()
        if trace and not watches_cpu:  # an accelerator came into use during the step
            trace.start.pop("cpu", None)
        for index, (_, taken, then) in enumerate([*pending, (0, sample, None)]):
            if watches_cpu:
                taken[CPU] = readings[index] if readings else UNKNOWN
            self.latest = taken
            self._on_sample(taken)
            if then:
                then()
        return trace if trace and trace.start else None

    def _make_peaks_exact(self, trace: Trace, sample: Sample, was_sampled: bool) -> None:
        """Take peaks from the trace, which has every level, where a counter was not reset."""
        for device, start in trace.start.items():
            reading = sample.get((device, "allocated"))
            if reading and not reading.exact and not was_sampled:
                levels = [each.levels.allocated or 0 for each in trace.allocations if each.device == device]
                sample[device, "allocated"] = Reading(reading.level, max([start.allocated or 0, *levels]))

    def prepare_step(self, batch: Any, traced: bool) -> None:
        """Between recordings: count the batch, and make the next recording a detailed one if `traced`."""
        traced = traced and self._can_trace and self._has_events()
        if not (traced or self._watches_cpu()) or not self._slot or not self._slot.is_free():
            return
        inputs = [Named(tensor, "input", name, None) for name, tensor in tensors_in(batch, "batch")]
        if self._watches_cpu() and self._update_cpu_level():
            if traced:
                self._cpu.drop_resized()
                self._cpu.count_external(named.tensor for named in self._tracked.named_tensors())
            self._cpu.count_external(named.tensor for named in inputs)
            self.latest = {**self.latest, CPU: Reading(self._cpu.level)}
        if traced:
            self.review_devices()
            self._trace = Trace(tensors=self._tracked.describe_all(inputs))
            for device in self._accelerators.devices:
                levels = (self.latest.get((device, name), UNKNOWN).level for name in Levels._fields)
                self._trace.start[device] = Levels(*levels)
            self._accelerators.begin_trace()

    def snapshot_gradients(self) -> None:
        """Name the tensors that are there now, in case they are gone by the end of a traced step."""
        if self._trace:
            self._trace.tensors += self._tracked.describe_all()

    def _update_cpu_level(self) -> bool:
        if not self._cpu_is_current and (began := time.monotonic()) >= self._next_rescan_at:
            self._cpu.rescan(named.tensor for named in self._tracked.named_tensors())
            self._cpu_is_current = True
            self.latest = {**self.latest, CPU: Reading(self._cpu.level)}
            self._rescans += 1
            if self._rescans >= _FREE_RESCANS:
                self._next_rescan_at = began + (time.monotonic() - began) / _RESCAN_SHARE
        return self._cpu_is_current

    def _reopen(self, was_tracing: bool) -> None:
        if was_tracing:
            self.forget_own_work()
        wanted = self._trace is not None or self._watches_cpu()
        if not wanted or not self._slot or not self._slot.is_free():
            self._cpu_is_current = False
        elif self._trace is not None:
            self._slot.open(DetailedRecording)
        elif self._update_cpu_level():
            self._opened_at = time.time_ns()
            self._slot.open(self._cpu.light_recording)

    def forget_own_work(self) -> None:
        """Give back the memory that we just used, and keep its peak out of the user's figures."""
        before, now = self.latest.get(RSS, UNKNOWN).level, self._process[0].read()[RSS].level
        if before and now and now - before > _WORTH_TRIMMING:
            with suppress(OSError, AttributeError, TypeError):  # only glibc has it
                ctypes.CDLL(None).malloc_trim(0)
        for meter in self._process:
            self.latest = {**self.latest, **meter.read()}

    @contextmanager
    def falling_back_to_counters(self) -> Iterator[None]:
        """Guard work on a trace. If that fails, the step keeps its levels, and no later one is traced."""
        try:
            yield
        except Exception as error:
            self._can_trace = False
            cause = error if isinstance(error, TooManyEvents) else f"a trace could not be read ({error!r})."
            self._warn_once("trace", f"{cause} Later steps get counters only.")

    def _end_trace(self, recording: LightRecording | DetailedRecording | None) -> Trace | None:
        begun, self._trace, trace = self._trace, None, None
        if begun and isinstance(recording, DetailedRecording):
            with self.falling_back_to_counters():
                trace = self._read_trace(recording, begun)
        self._accelerators.end_trace(trace)
        return trace

    def _read_trace(self, recording: DetailedRecording, begun: Trace) -> Trace:
        names = self._tracked.names()
        trace = recording.read(names)
        self._tracked.discover(names)
        trace.start = {device: begun.start.get(device, Levels()) for device in self._accelerators.devices}
        trace.tensors += begun.tensors + self._tracked.describe_all()
        self._tracked.resolve(trace)
        return trace
