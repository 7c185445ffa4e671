"""Takes the samples of one fit: counters at every boundary, and the recordings between them."""

import ctypes
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from memcallbacks.capture.counters.accelerators import AcceleratorMeter
from memcallbacks.capture.counters.process import RSS, process_meters
from memcallbacks.capture.cpu.level import CpuLedger
from memcallbacks.capture.profiler.event_tree import TooManyEvents
from memcallbacks.capture.profiler.recordings import DetailedRecording, LightRecording, check_private_calls
from memcallbacks.capture.profiler.slot import Recorder
from memcallbacks.capture.readings import UNKNOWN, Gauge, Sample
from memcallbacks.capture.tensors.models import Named, Subjects
from memcallbacks.capture.tensors.scan import tensors_in
from memcallbacks.events.model import Levels, Trace
from memcallbacks.options import Options
from memcallbacks.units import MIB

CPU = ("cpu", "allocated")

_FREE_RECOUNTS, _RECOUNT_SHARE = 10, 0.05  # a census scans the heap, and a profiler may interrupt every step
_COUNTERS_ONLY = "so this run has only counters: no traces or CPU levels"
_WORTH_TRIMMING = 8 * MIB


class Sampler:
    """Hands each sample to `on_sample`, in order. `say(topic, message)` tells the user something once."""

    def __init__(
        self,
        options: Options,
        subjects: Subjects,
        on_sample: Callable[[Sample], None],
        say: Callable[[str, str], None],
    ) -> None:
        self.latest: Sample = {}
        self._can_trace = True
        self._options, self._subjects, self._on_sample, self._say = options, subjects, on_sample, say
        self._cuts: list[tuple[int, Sample, Callable[[], None]]] = []
        self._opened_at = 0
        self._ledger_is_current = False
        self._recounts, self._next_recount_at = 0, 0.0
        self._trace: Trace | None = None  # begun and not yet ended
        self._recorder: Recorder | None = None

        # Two trackers would reset each other's peaks, so the second leaves all that is shared alone.
        self._is_second = Recorder.installed is not None
        reset = options.reset_peaks and not self._is_second
        with ExitStack() as stack:
            self._process = process_meters(reset_peaks=reset, python_heap=options.python_heap)
            self._accelerators = AcceleratorMeter(options, reset_peaks=reset, say=say)
            self._ledger = CpuLedger()
            for meter in (*self._process, self._accelerators):
                stack.callback(meter.close)
            stack.callback(self._ledger.close)
            if self._is_second:
                say("second", f"another tracker is running, {_COUNTERS_ONLY}, and no exact peaks.")
            elif missing := check_private_calls():
                say("private", f"this torch lacks {missing}, {_COUNTERS_ONLY}.")
            else:
                self._recorder = Recorder(self._stepped_aside)
                stack.callback(self._recorder.uninstall)
            self._parameter_devices = subjects.parameter_devices()
            self.close = stack.pop_all().close

    @property
    def devices(self) -> list[str]:
        return ["cpu", *self._accelerators.devices] if self._watches_cpu() else self._accelerators.devices

    def _watches_cpu(self) -> bool:
        if self._options.devices is not None:
            return "cpu" in self._options.devices
        return not self._accelerators.devices or "cpu" in self._parameter_devices

    def _has_events(self) -> bool:
        """MPS and cudaMallocAsync report none. A device that was asked for may first be used now."""
        awaited = bool(self._options.devices) and not self.devices
        return self._watches_cpu() or bool(self._accelerators.traceable) or awaited

    def review_devices(self) -> None:
        """A model may have moved since the fit began."""
        self._parameter_devices = self._subjects.parameter_devices()

    def _stepped_aside(self) -> None:
        self._say(
            "profiler",
            "your own profiler is running and only one can, so we step aside while it does. "
            "Those steps have no operator trace, and their CPU tensor figures are null.",
        )

    def _read(self) -> Sample:
        sample = self._accelerators.read()
        for meter in self._process:
            sample.update(meter.read())
        if self._is_second:
            sample = {key: gauge._replace(exact=False) for key, gauge in sample.items()}
        return sample

    def cut(self, then: Callable[[], None]) -> None:
        """Take a sample and leave the recording open. The next boundary hands it on, and runs `then`."""
        self._cuts.append((time.time_ns(), self._read(), then))

    @contextmanager
    def boundary(self, *, discard_trace: bool = False) -> Iterator[Trace | None]:
        """Close the recording, hand on its samples, and give its trace, if any. Reopen after the block."""
        collecting = gc.isenabled()
        gc.disable()  # a tensor that the collector freed now would be freed in no recording
        try:
            was_tracing = self._trace is not None
            yield self._settle(discard_trace)
            self._reopen(was_tracing)
        finally:
            if collecting:
                gc.enable()

    def _settle(self, discard_trace: bool) -> Trace | None:
        sample = self._read()  # before closing, which takes memory of its own
        recording = self._recorder.close() if self._recorder else None
        cuts, self._cuts = self._cuts, []
        times = [moment for moment, _, _ in cuts]
        trace = self._end_trace(None if discard_trace else recording) if self._trace else None
        gauges = None
        if self._ledger_is_current and trace:
            gauges = self._ledger.follow_trace(trace, times)
        elif self._ledger_is_current and isinstance(recording, LightRecording):
            gauges = self._ledger.follow_light(recording, self._opened_at, times)
        elif self._ledger_is_current and isinstance(recording, DetailedRecording):
            with self.falling_back_to_counters():
                gauges = self._ledger.follow_allocations(recording.cpu_allocations(), times)
        self._ledger_is_current = gauges is not None
        if trace:
            self._make_peaks_exact(trace, sample, bool(cuts))

        watches_cpu = self._watches_cpu()
        if trace and not watches_cpu:  # an accelerator came into use during the step
            trace.start.pop("cpu", None)
        for index, (_, taken, then) in enumerate([*cuts, (0, sample, None)]):
            if watches_cpu:
                taken[CPU] = gauges[index] if gauges else UNKNOWN
            self.latest = taken
            self._on_sample(taken)
            if then:
                then()
        return trace if trace and trace.start else None

    def _make_peaks_exact(self, trace: Trace, sample: Sample, was_cut: bool) -> None:
        """A trace has every level, so its peak is exact even where the counter was not reset."""
        for device, start in trace.start.items():
            gauge = sample.get((device, "allocated"))
            if gauge and not gauge.exact and not was_cut:
                levels = [
                    event.levels.allocated or 0 for event in trace.allocations if event.device == device
                ]
                sample[device, "allocated"] = Gauge(gauge.level, max([start.allocated or 0, *levels]))

    def prepare_step(self, batch: Any, traced: bool) -> None:
        """Inside a boundary: count the batch, and have the next recording be a detailed one if `traced`."""
        traced = traced and self._can_trace and self._has_events()
        if not (traced or self._watches_cpu()) or not self._recorder or not self._recorder.is_free():
            return
        inputs = [Named(tensor, "input", name, None) for name, tensor in tensors_in(batch, "batch")]
        if self._watches_cpu() and self._update_ledger():
            if traced:
                self._ledger.drop_resized()
                self._ledger.adopt(named.tensor for named in self._subjects.named_tensors())
            self._ledger.adopt(named.tensor for named in inputs)
            self.latest = {**self.latest, CPU: Gauge(self._ledger.level)}
        if traced:
            self.review_devices()
            self._trace = Trace(sightings=self._subjects.sightings(inputs))
            for device in self._accelerators.devices:
                levels = (self.latest.get((device, name), UNKNOWN).level for name in Levels._fields)
                self._trace.start[device] = Levels(*levels)
            self._accelerators.begin_trace()

    def look(self) -> None:
        """Name the tensors that are there now, in case they are gone by the end of a traced step."""
        if self._trace:
            self._trace.sightings += self._subjects.sightings()

    def _update_ledger(self) -> bool:
        if not self._ledger_is_current and (began := time.monotonic()) >= self._next_recount_at:
            self._ledger.recount(named.tensor for named in self._subjects.named_tensors())
            self._ledger_is_current = True
            self.latest = {**self.latest, CPU: Gauge(self._ledger.level)}
            self._recounts += 1
            if self._recounts >= _FREE_RECOUNTS:
                self._next_recount_at = began + (time.monotonic() - began) / _RECOUNT_SHARE
        return self._ledger_is_current

    def _reopen(self, was_tracing: bool) -> None:
        if was_tracing:
            self.forget_own_work()
        wanted = self._trace is not None or self._watches_cpu()
        if not wanted or not self._recorder or not self._recorder.is_free():
            self._ledger_is_current = False
        elif self._trace is not None:
            self._recorder.open(DetailedRecording)
        elif self._update_ledger():
            self._opened_at = time.time_ns()
            self._recorder.open(self._ledger.light_recording)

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
        """For work on a trace. If that fails, the step keeps its levels, and no later one is traced."""
        try:
            yield
        except Exception as error:
            self._can_trace = False
            cause = error if isinstance(error, TooManyEvents) else f"a trace could not be read ({error!r})."
            self._say("trace", f"{cause} Later steps get counters only.")

    def _end_trace(self, recording: LightRecording | DetailedRecording | None) -> Trace | None:
        begun, self._trace, trace = self._trace, None, None
        if begun and isinstance(recording, DetailedRecording):
            with self.falling_back_to_counters():
                trace = self._read_trace(recording, begun)
        self._accelerators.end_trace(trace)
        return trace

    def _read_trace(self, recording: DetailedRecording, begun: Trace) -> Trace:
        names = self._subjects.names()
        trace = recording.read(names)
        self._subjects.discover(names)
        trace.start = {device: begun.start.get(device, Levels()) for device in self._accelerators.devices}
        trace.sightings += begun.sightings + self._subjects.sightings()
        self._subjects.resolve(trace)
        return trace
