"""Host memory that keeps rising with no tensor behind it."""

from collections.abc import Iterator

import numpy as np

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.leaks import EVEN_SHARE, rise_of
from memcallbacks.diagnosis.series import StepSeries
from memcallbacks.store.notes import HostSample, only
from memcallbacks.units import MIB, format_bytes

_LEAST_HOST_BYTES = 48 * MIB  # malloc's own drift reaches tens of MiB


def unheld_host(series: StepSeries) -> Iterator[Finding]:
    """Growth of the process that tensors, and files that it maps, do not account for."""
    if not series.has_process or any(growth.is_leak and growth.device == "cpu" for growth in series.growths):
        return
    steps = series.steady.where(series.steady["traced"] != 1).knowing("rss_bytes")
    levels = steps["rss_bytes"]
    if series.device == "cpu":
        levels = levels - np.nan_to_num(steps["allocated_bytes"])
    if mapped := [(each.step, each.mapped_bytes) for each in _host_samples(series) if each.mapped_bytes]:
        levels = levels - np.interp(steps["step"], *np.array(mapped).T)
    rise = rise_of(levels, _LEAST_HOST_BYTES)
    named = [growth for growth in series.growths if growth.graphs_per_step or growth.host_bytes_per_step]
    if rise is None or any(growth.is_leak or growth.host_bytes >= rise.size / 3 for growth in named):
        return
    first = steps.number(rise.start + 1)
    rate = rise.size / (steps.number(-3) - steps.number(rise.start))
    yield series.finding(
        "leak",
        "warning",
        f"The process's RSS grows by {format_bytes(rate)} a step from step {first}, "
        f"{format_bytes(rise.size)} in all, with no tensor behind it.",
        "Track with `python_heap=True` to see whether Python's objects grow. If they do not, a native "
        "library or malloc's fragmentation does: try MALLOC_MMAP_THRESHOLD_=131072, or jemalloc.",
        rise.size,
        step=first,
        subject="rss",
    )


def in_workers(series: StepSeries) -> Iterator[Finding]:
    samples = [sample for sample in _host_samples(series) if sample.worker_bytes and series.has_process]
    for pid in dict.fromkeys(note.worker_pid for note in reversed(samples)):
        life = [note for note in samples if note.worker_pid == pid]
        steps, sizes = np.array([(note.step, note.worker_bytes) for note in life], dtype=float).T
        # A worker runs ahead of training, so it is done before the last sample; and it starts with a burst.
        steps, sizes = steps[1:], sizes[1:]
        rates = np.diff(sizes) / np.maximum(np.diff(steps), 1)
        if len(rates) < 3 or sizes[-1] - sizes[0] < _LEAST_HOST_BYTES / 2:
            continue
        rate = (sizes[-1] - sizes[0]) / (steps[-1] - steps[0])
        if np.sort(rates[-4:])[1] >= EVEN_SHARE * rate and sizes[-1] > sizes[-3]:
            yield series.finding(
                "leak",
                "warning",
                f"A loader worker (one of {life[-1].workers}) grows by {format_bytes(rate)} a step, from "
                f"{format_bytes(sizes[0])} to {format_bytes(sizes[-1])} of its own, with no tensor of the "
                "training process behind it.",
                "Look for a cache in the dataset. Keep long lists of Python objects in a NumPy or Arrow "
                "array: a forked worker copies every object that it reads.",
                sizes[-1] - sizes[0],
                holder="loader workers",
                step=int(steps[0]),
                subject="workers",
            )
            return


def _host_samples(series: StepSeries) -> list[HostSample]:
    return [sample for sample in only(HostSample, series.notes) if sample.fit == series.fit]


DETECTORS = (unheld_host, in_workers)
