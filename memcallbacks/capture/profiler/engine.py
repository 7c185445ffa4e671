"""Torch's profiler as an engine: a detailed recording of each planned step, and light ones between."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from memcallbacks.capture import ranks
from memcallbacks.capture.engine import CPU, Engine, Recording, Setting, Slack
from memcallbacks.capture.profiler.cpu_level import CpuLevel
from memcallbacks.capture.profiler.detail import Detail
from memcallbacks.capture.profiler.recordings import DetailedRecording, LightRecording
from memcallbacks.capture.profiler.slot import ProfilerSlot
from memcallbacks.capture.profiler.threads import OtherThreads
from memcallbacks.capture.readings import Reading, Sample
from memcallbacks.capture.tensors.models import Named
from memcallbacks.capture.tensors.parallel import ran_replicas
from memcallbacks.events.model import Trace

_FREE_RESCANS, _RESCAN_SHARE = 10, 0.05  # a scan is slow, and a profiler may interrupt every step
_STEPS_WITH_ADDRESSES = 3  # after a scan. By then, what steps leave to each other has been replaced
_DATA_PARALLEL = (
    "nn.DataParallel runs forward on threads that a trace does not see. The peaks and levels of steps "
    "include it, but ops, modules, categories and the place of the peak leave it out, and its activations "
    "count as `other`. To see those, track on one device or with DistributedDataParallel."
)


@dataclass
class _ReadTrace:
    """A recording that was read as it closed, since the CPU's level depends on it."""

    trace: Trace
    is_whole = True

    def signature(self, devices: Sequence[str]) -> Hashable | None:
        return None

    def slack(self) -> Slack:
        return Slack()

    def keep(self) -> None:
        pass

    def read(self) -> Trace:
        return self.trace


class ProfilerEngine(Engine):
    """Keeps recordings back to back while the CPU is watched, and pauses for the user's own profiler."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._marks_at: list[int] = []
        self._opened_at = 0
        self._is_tracing = self._cpu_is_current = False
        self._rescans, self._next_rescan_at, self._steps_since_scan = 0, 0.0, 0
        # gloo's threads free blocks unseen, so on a rank the level would drift from step to step.
        self._is_rank = ranks.count() > 1
        self._cpu = CpuLevel()
        self._slot = ProfilerSlot(self._paused)
        self._detail = Detail(self._slot.close, setting.warn_once)
        self._threads = OtherThreads()

    def close(self) -> None:
        try:
            self._threads.close()
            self._detail.unpatch()
            self._slot.uninstall()
        finally:
            self._cpu.close()

    def _paused(self) -> None:
        self._setting.warn_once(
            "profiler",
            "your own profiler is running and only one can, so memcallbacks pauses while it does. "
            "Those steps have no operator trace, and their CPU tensor figures are null.",
        )

    def mark(self) -> None:
        self._marks_at.append(time.time_ns())

    def stop(self, *, discard: bool) -> tuple[list[Sample], Recording | None]:
        recording, is_wanted, self._is_tracing = self._slot.close(), self._is_tracing and not discard, False
        times, self._marks_at = self._marks_at, []
        self._detail.unpatch()
        if self._cpu_is_current and self._threads.have_worked():
            self._cpu.is_sure = False
        trace = readings = None
        if isinstance(recording, DetailedRecording) and is_wanted:
            with self._setting.guard():
                trace = self._read(recording)
        if self._cpu_is_current and trace:
            readings = self._cpu.follow_trace(trace, times)
        elif self._cpu_is_current and isinstance(recording, LightRecording):
            readings = self._cpu.follow_light(recording, self._opened_at, times)
        elif self._cpu_is_current and isinstance(recording, DetailedRecording):
            with self._setting.guard():
                readings = self._cpu.follow_allocations(recording.cpu_allocations(), times)
        if isinstance(recording, DetailedRecording) and not self._detail.was_harmless(recording):
            trace = readings = None
        self._cpu_is_current = readings is not None and not self._is_rank
        samples: list[Sample] = [{} for _ in range(len(times) + 1)]
        for sample, reading in zip(samples, readings or (), strict=False):
            sample[CPU] = reading._replace(exact=reading.exact and not self._is_rank)
        return samples, _ReadTrace(trace) if trace else None

    def _read(self, recording: DetailedRecording) -> Trace:
        tracked = self._setting.tracked
        names = tracked.names()
        trace = recording.read(names)
        tracked.discover(names)
        tracked.resolve_modules(trace)
        if ran_replicas(trace):
            trace.lacks_threads = True
            self._setting.warn_once("data_parallel", _DATA_PARALLEL)
        return trace

    def begin_step(
        self, kind: Hashable, tensors: list[Named], *, planned: bool, watches_cpu: bool
    ) -> tuple[bool, Sample]:
        counts_cpu = watches_cpu and (planned or not self._is_rank)
        if not (planned or counts_cpu) or not self._slot.is_free():
            return False, {}
        if counts_cpu and self._update_cpu_level():
            self._cpu.count_external(named.tensor for named in tensors)
        self._is_tracing, self._steps_since_scan = planned, self._steps_since_scan + 1
        return planned, self._level()

    def _level(self) -> Sample:
        return {CPU: Reading(self._cpu.level)} if self._cpu_is_current else {}

    def _update_cpu_level(self) -> bool:
        is_due = not (self._cpu_is_current and self._cpu.is_sure)
        if is_due and (began := time.monotonic()) >= self._next_rescan_at:
            self._cpu.rescan(self._older_tensors(self._setting.tracked))
            self._cpu_is_current, self._steps_since_scan = True, 0
            self._rescans += 1
            if self._rescans >= _FREE_RESCANS:
                self._next_rescan_at = began + (time.monotonic() - began) / _RESCAN_SHARE
        return self._cpu_is_current

    def resume(self, *, watches_cpu: bool) -> Sample:
        wanted = self._is_tracing or (watches_cpu and not self._is_rank)
        if not wanted or not self._slot.is_free():
            self._cpu_is_current = False
        elif self._is_tracing:
            with self._setting.guard():
                self._slot.open(self._detail.open)
        elif self._update_cpu_level():
            self._opened_at = time.time_ns()
            is_fresh = self._steps_since_scan <= _STEPS_WITH_ADDRESSES
            if is_fresh and self._cpu.needs_addresses and self._setting.wants_ops:
                with self._setting.guard():
                    self._slot.open(partial(DetailedRecording, shapes=False, stacks=False))
            else:
                self._slot.open(LightRecording)
        return self._level()
