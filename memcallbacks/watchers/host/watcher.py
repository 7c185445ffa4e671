"""Decides when to sample the host's memory, and when its growth calls for costlier evidence."""

import gc
import tracemalloc
from dataclasses import replace
from functools import cached_property

import psutil
import pyarrow as pa

from memcallbacks.capture.counters.process import data_and_code_bytes, malloc_bytes
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.notes import HostSample
from memcallbacks.store.schema import StepRow
from memcallbacks.units import MIB
from memcallbacks.watchers.base import Fit, Watcher
from memcallbacks.watchers.host import libraries
from memcallbacks.watchers.host.budget import Budget
from memcallbacks.watchers.host.limits import host_capacity
from memcallbacks.watchers.host.objects import ObjectCounts
from memcallbacks.watchers.host.weights import Scale
from memcallbacks.watchers.host.workers import WorkerWatch

_WARM_UP = 4  # steps
_LEAST_CLIMB = 8 * MIB
_EVERY_EPOCH_UNTIL = 8


class HostWatcher(Watcher):
    """Samples the host's memory at steps and epochs that lie ever further apart, and as RSS climbs."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._workers = WorkerWatch(fit)
        self._readings, self._evidence = Budget(0.5), Budget(3)
        self._count, self._next_step = 0, 2
        self._epochs, self._next_epoch = 0, 2
        self._climbs_from = self._next_rss = 0
        self._figures = 0
        self._objects = ObjectCounts()
        self._settled: HostSample | None = None  # the first after warm-up
        self._counted: HostSample | None = None  # the last one that counted Python's objects
        self._rises = self._high = self._collections = 0

    def epoch_began(self) -> None:
        self._epochs += 1

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        if not rows:
            return
        row = rows[0]
        self._count += 1
        self._workers.step_ended(row)
        if decoded:  # the trace's memory is ours
            return
        rss = row["rss_bytes"] or 0
        if self._count >= self._next_step:
            self._next_step, self._climbs_from = self._count + max(self._count // 2, 2), rss
        elif self._epochs >= self._next_epoch:
            self._next_epoch = self._epochs + 1 + (self._epochs >= _EVERY_EPOCH_UNTIL) * self._epochs // 4
        elif rss < self._next_rss:
            return
        self._next_rss = rss + max(_LEAST_CLIMB, (rss - self._climbs_from) // 4)
        sample = self._read(row)
        if self._evidence.is_left:
            with self._evidence.spending():
                sample = self._with_objects(self._with_figure_size(sample))
        self._fit.writer.note(sample)

    def close(self) -> None:
        self._workers.close()

    @cached_property
    def _capacity(self) -> int:
        return host_capacity()

    def _read(self, row: StepRow) -> HostSample:
        used, is_tracing = psutil.Process().memory_info(), tracemalloc.is_tracing()
        sample = HostSample(
            fit=self._fit.number,
            step=row["step"],
            capacity_bytes=self._capacity,
            rss_bytes=used.rss,
            mapped_bytes=getattr(used, "shared", None),
            tensor_bytes=row["allocated_bytes"] if row["device"] == "cpu" else None,
            arrow_bytes=pa.total_allocated_bytes(),
            heap_bytes=tracemalloc.get_traced_memory()[0] if is_tracing else None,
            # It counts the entries of its table, which are half of what it takes from malloc.
            tracemalloc_bytes=2 * tracemalloc.get_tracemalloc_memory() if is_tracing else None,
            profiler=libraries.running_profiler(),
            figures=len(libraries.open_figures()),
        )
        if not self._readings.is_left:
            return sample
        with self._readings.spending():
            in_use, free = malloc_bytes() or (None, None)
            data, code = data_and_code_bytes() or (None, None)
            return replace(
                sample, data_bytes=data, code_bytes=code, malloc_used_bytes=in_use, malloc_free_bytes=free
            )

    def _with_figure_size(self, sample: HostSample) -> HostSample:
        if (sample.figures or 0) < 2 * self._figures + 3:
            return sample
        figures = libraries.open_figures()
        self._figures, self.used_memory = len(figures), True
        return replace(sample, figure_bytes=Scale().mean_bytes(figures[-2:]))

    def _with_objects(self, sample: HostSample) -> HostSample:
        """Count Python's objects once the memory in use has risen twice, and again as it goes on rising."""
        if self._count < _WARM_UP or sample.used_bytes is None:
            return sample
        self._settled = self._settled or sample
        climb = sample.used_growth(self._settled)
        if climb >= self._high + _LEAST_CLIMB // 2:
            self._rises, self._high = self._rises + 1, climb
        growth = sample.used_growth(self._counted or self._settled)
        if self._rises < 2 or growth < max(_LEAST_CLIMB, climb / 3):
            return sample
        self.used_memory = True
        gain = self._objects.count(growth, with_tensors=sample.tensor_bytes is None)
        before, self._counted = self._counted, sample
        collections, self._collections = self._collections, gc.get_stats()[-1]["collections"]
        if before:
            sample = replace(sample, counted_since=before.step, was_collected=self._collections > collections)
        return replace(sample, **gain._asdict()) if gain else sample
