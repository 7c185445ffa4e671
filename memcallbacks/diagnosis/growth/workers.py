"""Loader workers that grow: by what they allocate, or by the parent's pages that they copy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.growth.climbs import EVEN_SHARE
from memcallbacks.diagnosis.growth.host_causes import LEAST_BYTES, Batches
from memcallbacks.diagnosis.series import StepSeries
from memcallbacks.store.notes import HostSample, only
from memcallbacks.units import format_bytes

_LEAST_BYTES = LEAST_BYTES / 3
_PREFETCH = 2  # batches that each worker is ahead, by torch's default
_LIST = (
    "Keep long lists and dicts of Python objects in a NumPy or Arrow array: a forked worker copies the page "
    "of every object that it reads."
)
_CACHE = "Look for what the dataset or `collate_fn` keeps from call to call, such as a cache, and bound it."
_CAUSES = {
    "allocates": (" It is memory that the worker allocates and keeps.", _CACHE),
    "copies": (
        " It copies the pages that it shared with the training process, at most until it has all.",
        _LIST,
    ),
    "unknown": ("", f"{_CACHE} {_LIST}"),
}


class _Growth(NamedTuple):
    """What one worker gained in its life."""

    cause: str
    size: float
    steps: float
    first: HostSample
    last: HostSample


def in_workers(series: StepSeries) -> Iterator[Finding]:
    if not series.has_process:
        return
    samples = [each for each in only(HostSample, series.notes) if each.fit == series.fit]
    lives: dict[int, list[HostSample]] = {}
    for each in samples:
        if each.worker_pid:
            lives.setdefault(each.worker_pid, []).append(each)
    found = [growth for life in lives.values() if (growth := _growth_in(life, samples))]
    found = [each for each in found if each.size > Batches.of(series, each.first.step, each.last.step).growth]
    if sum(each.size for each in found) < LEAST_BYTES / 2:
        return
    worst = max(found, key=lambda each: (each.cause != "unknown", each.size))
    # malloc's drift may look like growth in one life, but not in most.
    long_lives = sum(_age(life[-1]) >= _age(worst.last) for life in lives.values())
    if 2 * len(found) < long_lives and worst.size < 2 * LEAST_BYTES:
        return
    step, size = min(each.first.step for each in found), format_bytes(worst.size)
    rate = format_bytes(worst.size / worst.steps)
    evidence, advice = _CAUSES[worst.cause]
    again = " Each new set of workers starts over." if len(found) > 1 else ""
    yield series.finding(
        "leak",
        "warning",
        f"A loader worker (one of {worst.last.workers}) grows by about {rate} a step from step {step}, "
        f"{size} within {worst.steps:,.0f} steps.{evidence}{again}",
        advice,
        worst.size,
        holder="loader workers",
        step=step,
        subject="workers",
    )


def _growth_in(life: list[HostSample], samples: list[HostSample]) -> _Growth | None:
    workers = life[0].workers
    if life[0].worker_steps is None:  # an earlier release stored only the private pages
        return _steady(life[1:], "worker_bytes", "unknown", ahead=0)
    if growth := _steady(life, "worker_allocated_bytes", "allocates", ahead=_PREFETCH * workers):
        return growth
    paged = [each for each in life if each.worker_shared_bytes is not None]
    if len(paged) < 4:
        return None
    # A mapped file's pages can be private too, and a page that no longer is shared may have been freed.
    shared, private = _column(paged, "worker_shared_bytes"), _column(paged, "worker_bytes")
    copies = np.clip(np.minimum(-np.diff(shared), np.diff(private)), 0, None)
    # A full pass of the collector copies much at once, and so does the parent's first update of its weights.
    *_, third, second, largest = np.sort(copies)
    if copies.sum() - largest < _LEAST_BYTES or third < second / 4:
        return None
    # What a worker allocates comes first from the free lists that it inherited, and copies those pages.
    before = [each for each in samples if each.rss_bytes and each.step <= paged[-1].step]
    is_copying = not before or copies.sum() > 2 * (before[-1].malloc_free_bytes or 0)
    if not is_copying:
        return _steady(paged, "worker_bytes", "unknown", ahead=_PREFETCH * workers)
    return _Growth("copies", copies.sum(), _age(paged[-1]) - _age(paged[0]), paged[0], paged[-1])


def _steady(life: list[HostSample], name: str, cause: str, *, ahead: int) -> _Growth | None:
    """Growth that goes on until the workers have made their last batch, and stays. A queue drains."""
    life = [each for each in life if getattr(each, name)]
    if len(life) < 4:
        return None
    ages, sizes = np.array([_age(each) for each in life]), _column(life, name)
    floors, end = np.minimum.accumulate(sizes[::-1])[::-1], ages[-1] - ahead
    rises = np.diff(np.interp(np.linspace(ages[0], end, 4), ages, floors))
    size = floors[-1] - floors[0]
    if end <= ages[0] or size < _LEAST_BYTES or rises.min() < EVEN_SHARE * size / len(rises):
        return None
    if np.count_nonzero(np.diff(floors) > size / 50) < 3 or (sizes - floors).max() > size / 4:
        return None
    return _Growth(cause, size, end - ages[0], life[0], life[-1])


def _age(sample: HostSample) -> int:
    return sample.step if sample.worker_steps is None else sample.worker_steps


def _column(life: list[HostSample], name: str) -> np.ndarray:
    return np.array([getattr(each, name) for each in life], dtype=float)
