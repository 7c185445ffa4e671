"""Why the host's memory has risen, from the samples that were taken as it did."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from memcallbacks.diagnosis.series import StepSeries
from memcallbacks.store.notes import HostSample
from memcallbacks.store.notes.host import ACCOUNTS
from memcallbacks.units import MIB, counted, format_bytes

LEAST_BYTES = 48 * MIB  # malloc's own drift reaches tens of MiB
_MANY_SHAPES = 8
_LARGE_SHARE = 0.1  # of the host's memory: from here on, even bounded growth is worth a warning
_COPIES = 4  # of a batch, or of a step's tensors, that malloc may come to keep room for
_PROFILERS = {
    "torch": (
        "Torch's profiler was recording all that time, and it keeps every event until it stops.",
        "Profile only a few steps, with `schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, "
        "repeat=1)` and `step()`, or take the profiler out (in Lightning, `profiler=None`).",
    ),
    "cuda_history": (
        "CUDA's memory history was on all that time, and it keeps a stack for every allocation.",
        "Bound it with `torch.cuda.memory._record_memory_history(max_entries=100_000)`.",
    ),
}
_USE_HEAP = "Track with `python_heap=True`, to tell Python's arrays and bytes from a native library's memory."


class Cause(NamedTuple):
    """The part of a finding that follows from the evidence."""

    evidence: str
    advice: str
    holder: str | None = None
    kind: str = "leak"
    severity: str = "warning"


class Batches(NamedTuple):
    """How the work changed over some steps."""

    shapes: int  # or else different peaks, as the shapes may be unknown or change inside the model
    growth: float  # of host memory, at most, that batches explain by getting larger

    @classmethod
    def of(cls, series: StepSeries, first: int, last: int) -> "Batches":
        steps = series.stages[series.stage]
        steps = steps.where((steps["step"] >= first) & (steps["step"] <= last))
        shapes = series.batch_shapes(steps)
        passing = steps["peak_bytes"] - steps["allocated_bytes"]
        passing = passing[~np.isnan(passing)]
        sizes = [np.array([8 * math.prod(shape) for shape in shapes]), passing * (series.device == "cpu")]
        return cls(max(len(set(shapes)), len(np.unique(passing))), _COPIES * max(map(_trend, sizes)))


def _trend(sizes: np.ndarray) -> float:
    """How much larger the last sizes are than the first, if they are clearly so."""
    third = len(sizes) // 3
    if third < 2 or np.quantile(sizes[-third:], 0.1) <= np.quantile(sizes[:third], 0.9):
        return 0
    return float(np.ptp(sizes))


def cause_of(
    samples: list[HostSample], during: list[HostSample], size: float, batches: Batches, *, is_steady: bool
) -> Cause | None:
    """The cause of a rise by `size`, to which the samples `during` belong. None if it is no fault."""
    during = [each for each in during if each.used_bytes is not None]
    spans = [(_resident(now, then), now.used_growth(then)) for then, now in pairwise(during)]
    if len(spans) > 2:  # one large allocation, as of a buffer or a thread's stack, is not what keeps rising
        spans.remove(max(spans, key=lambda span: span[1] - span[0]))
    resident, used = (sum(span[n] for span in spans) for n in (0, 1))
    if resident < size / 8:
        return Cause("", _USE_HEAP) if is_steady else None
    first, last = during[0], during[-1]
    is_large = size >= _LARGE_SHARE * (last.capacity_bytes or math.inf)
    is_allocating = used >= min(ACCOUNTS * resident, LEAST_BYTES)
    if is_steady:
        if is_allocating and (count := _last_count(during)):
            return _python_objects(count)
        if cause := _library(during, is_allocating=is_allocating):
            return cause
    # The cache's own bytes are at most a quarter of the addresses that its code takes.
    code = last.growth("code_bytes", samples[0])
    if batches.shapes >= _MANY_SHAPES and code >= 16 * MIB and used <= code / 3:
        return _kernel_cache(first, last, batches, is_large=is_large)
    if is_allocating:
        return _unknown(during) if is_steady else None
    if last.growth("malloc_free_bytes", first) >= ACCOUNTS * _resident(last, first):
        is_endless = is_steady and batches.shapes < _MANY_SHAPES and size >= 2 * LEAST_BYTES
        return _free_lists(first, last, is_grave=is_large or is_endless)
    return None  # pages that were allocated earlier have become resident


def _resident(now: HostSample, then: HostSample) -> int:
    return now.growth("rss_bytes", then) - now.growth("mapped_bytes", then) - now.growth("tensor_bytes", then)


def _last_count(during: list[HostSample]) -> HostSample | None:
    """The last count of Python's objects, if what they had gained accounted for the growth."""
    counts = [each for each in during[1:] if each.counted_since is not None]
    return counts[-1] if counts and counts[-1].object_type else None


def _python_objects(now: HostSample) -> Cause | None:
    if now.object_limit:
        return None
    objects = counted(now.objects or 0, f"`{now.object_type}` object")
    added = f"between steps {now.counted_since} and {now.step}, "
    added += f"about {format_bytes(now.object_bytes)} with their contents"
    if now.object_holder is not None:
        holder = f"`{now.object_holder}`" if now.object_holder else "a container"
        evidence = f"Python's objects account for it: {holder} gained {objects} {added}."
        advice = f"Clear {holder if now.object_holder else 'it'} once its items are used, or bound it."
        return Cause(evidence, advice, now.object_holder or None)
    evidence = f"Python's objects account for it: {objects} came {added}."
    if now.was_collected:
        return Cause(evidence, f"Find what keeps a `{now.object_type}` alive, with `gc.get_referrers`.")
    return Cause(
        f"{evidence} The collector has made no full pass since, so they may be garbage in reference cycles.",
        "Call `gc.collect()` now and then, such as once an epoch.",
        kind="accumulation",
        severity="info",
    )


def _library(during: list[HostSample], *, is_allocating: bool) -> Cause | None:
    first, last = during[0], during[-1]
    least = ACCOUNTS * _resident(last, first)
    if (size := last.growth("tracemalloc_bytes", first)) >= least:
        return Cause(
            f"tracemalloc is tracing, and its own records grew by {format_bytes(size)}.",
            "Call `tracemalloc.stop()`, or leave out `python_heap=True`, once you have what you need.",
        )
    if (size := last.growth("arrow_bytes", first)) >= least:
        return Cause(
            f"Arrow's arrays and tables grew by {format_bytes(size)}.",
            "Let go of the Arrow tables that you have read, or memory-map their files.",
        )
    if is_allocating and first.profiler and all(each.profiler == first.profiler for each in during):
        return Cause(*_PROFILERS[first.profiler])
    return None


def _heap(first: HostSample, last: HostSample) -> str:
    free, used = (last.growth(name, first) for name in ("malloc_free_bytes", "malloc_used_bytes"))
    return (
        f"From step {first.step} to {last.step}, malloc's free lists grew by {format_bytes(free)} "
        f"and its bytes in use by {format_bytes(used)}"
    )


def _kernel_cache(first: HostSample, last: HostSample, batches: Batches, *, is_large: bool) -> Cause:
    heap = f" {_heap(first, last)}." if last.growth("malloc_free_bytes", first) > 0 else ""
    return Cause(
        "oneDNN compiles and caches kernels for each new input shape, and these steps had at least "
        f"{batches.shapes:,} shapes. The cache is bounded, but its entries fragment the heap.{heap}",
        "Start Python with both ONEDNN_PRIMITIVE_CACHE_CAPACITY=1 and LRU_CACHE_CAPACITY=1, which costs time "
        "where shapes repeat, or pad inputs to a few shapes.",
        kind="fragmentation",
        severity="warning" if is_large else "info",
    )


def _free_lists(first: HostSample, last: HostSample, *, is_grave: bool) -> Cause:
    return Cause(
        f"{_heap(first, last)}: the memory was freed, but lies between blocks that are still in use.",
        "Start Python with MALLOC_MMAP_THRESHOLD_=131072, so that large blocks go back to the system. "
        "It slows steps on the CPU.",
        kind="fragmentation",
        severity="warning" if is_grave else "info",
    )


def _unknown(during: list[HostSample]) -> Cause:
    """What was ruled out."""
    first, last = during[0], during[-1]
    used = last.used_growth(first)
    ruled_out = {
        "fragmentation": last.malloc_free_bytes is not None
        and last.growth("malloc_free_bytes", first) < used / 3,
        "the objects that Python's collector lists": any(each.counted_since is not None for each in during),
        "open figures": last.figures == first.figures,
        "a profiler": not any(each.profiler for each in during),
    }
    evidence = f"From step {first.step} to {last.step}, {format_bytes(used)} was allocated and not freed."
    if any(ruled_out.values()):
        evidence += f" Ruled out: {', '.join(name for name, is_so in ruled_out.items() if is_so)}."
    if last.heap_bytes is None:
        return Cause(evidence, _USE_HEAP)
    heap = last.growth("heap_bytes", first)
    evidence += f" Python's heap grew by {format_bytes(max(heap, 0))}."
    if heap >= ACCOUNTS * used:
        return Cause(
            evidence, "Compare two `tracemalloc.take_snapshot()`, to find the line that allocates it."
        )
    return Cause(
        evidence, "Run under `memray run --native` or heaptrack, to find the native code that allocates it."
    )
