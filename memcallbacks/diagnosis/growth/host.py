"""Host memory that keeps rising with no tensor behind it: at what rhythm, and since when."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.growth.climbs import EVEN_SHARE, Rise, rise_of
from memcallbacks.diagnosis.growth.host_causes import LEAST_BYTES, Batches, cause_of
from memcallbacks.diagnosis.growth.workers import in_workers
from memcallbacks.diagnosis.series import StepColumns, StepSeries
from memcallbacks.store.notes import HostSample, only
from memcallbacks.units import MIB, format_bytes

_FEWEST_EPOCHS, _FEWEST_FIGURES = 5, 4


class _Pace(NamedTuple):
    """How long something has grown, in steps or in epochs."""

    unit: str
    first: int
    length: int

    def __str__(self) -> str:
        return f"{'an' if self.unit == 'epoch' else 'a'} {self.unit} from {self.unit} {self.first}"


def unheld_host(series: StepSeries) -> Iterator[Finding]:
    """Growth of the process that tensors, and files that it maps, do not account for."""
    if not series.has_process:
        return
    samples = [each for each in only(HostSample, series.notes) if each.fit == series.fit]
    samples = [each for each in samples if each.mapped_bytes or each.rss_bytes]
    if figures := _open_figures(series, samples):
        yield figures
    if any(growth.is_leak and growth.device == "cpu" for growth in series.growths):
        return
    steps = series.steady.where(series.steady["traced"] != 1).knowing("rss_bytes")
    levels = steps["rss_bytes"]
    if series.device == "cpu":
        levels = levels - np.nan_to_num(steps["allocated_bytes"])
    if mapped := [(each.step, each.mapped_bytes) for each in samples if each.mapped_bytes]:
        levels = levels - np.interp(steps["step"], *np.array(mapped).T)
    steady = rise_of(levels, LEAST_BYTES) or _rise_by_epochs(steps, levels)
    if (rise := steady or _uneven_rise(levels)) is None:
        return
    named = [growth for growth in series.growths if growth.graphs_per_step or growth.host_bytes_per_step]
    explained = [growth.host_bytes for growth in named] + [figures.size_bytes or 0 if figures else 0]
    if any(growth.is_leak for growth in named) or max(explained) >= rise.size / 3:
        return
    steps, levels = steps.where(slice(rise.start, None)), levels[rise.start :]
    batches = Batches.of(series, steps.number(0), steps.number(-1))
    during = [each for each in samples if each.step >= steps.number(0)]
    during = during if len(during) >= 3 else samples[-3:]
    cause = cause_of(samples, during, rise.size, batches, is_steady=bool(steady))
    if cause is None or batches.growth >= rise.size:
        return
    pace, size = _pace(steps, levels, rise.size), format_bytes(rise.size)
    growth = f"{format_bytes(rise.size / pace.length)} {pace}, {size} in all"
    if not steady:
        growth = f"{size} between steps {steps.number(1)} and {steps.number(-1)}"
    tensor = "tensor" if series.device == "cpu" else f"tensor on {series.device}"
    yield series.finding(
        cause.kind,
        cause.severity,
        f"The process's RSS grows by {growth}, with no {tensor} behind it. {cause.evidence}".rstrip(),
        cause.advice,
        rise.size,
        holder=cause.holder,
        step=steps.number(1),
        subject="rss",
    )


def _epoch_starts(steps: StepColumns) -> np.ndarray:
    return np.flatnonzero(np.diff(np.nan_to_num(steps["epoch"]), prepend=-1))


def _rise_by_epochs(steps: StepColumns, levels: np.ndarray) -> Rise | None:
    """The rise that the epochs' floors end with, if each third of it has its part. Few epochs show one."""
    starts = _epoch_starts(steps)
    length = len(starts)
    while length >= _FEWEST_EPOCHS:
        every = np.minimum.reduceat(levels, starts)
        floors = every[-length:]
        thirds = np.diff(np.interp(np.linspace(0, length - 1, 4), np.arange(length), floors))
        size, rises = floors[-1] - floors[0], np.diff(floors)
        is_new = floors[-1] >= every[:-length].max(initial=0) + size / 2
        is_even = thirds.min() >= EVEN_SHARE * thirds.mean() and rises.max() <= size * 2 / 3
        if size >= LEAST_BYTES and is_even and is_new:
            first = int((rises >= EVEN_SHARE * rises.mean()).argmax())
            return Rise(int(starts[first + 1 - length]) - 1, floors[-1] - floors[first])
        length -= max(length // 4, 1)
    return None


def _uneven_rise(levels: np.ndarray) -> Rise | None:
    """A large rise of any shape, which may have levelled off."""
    if len(levels) < 16:
        return None
    size = np.median(levels[-len(levels) // 8 :]) - (first := np.median(levels[:3]))
    return (
        Rise(max(int((levels > first + size / 10).argmax()) - 1, 0), size)
        if size >= 2 * LEAST_BYTES
        else None
    )


def _pace(steps: StepColumns, levels: np.ndarray, size: float) -> _Pace:
    """In epochs if the level is flat within them."""
    numbers, epochs = steps["step"], steps["epoch"]
    by_step = _Pace("step", steps.number(1), max(steps.number(-min(3, len(steps))) - steps.number(0), 1))
    firsts = _epoch_starts(steps)
    lasts = np.append(firsts[1:], len(steps)) - 1
    firsts, lasts = firsts[lasts > firsts], lasts[lasts > firsts]
    if len(firsts) < 3:
        return by_step
    within = np.median((levels[lasts] - levels[firsts]) / (numbers[lasts] - numbers[firsts]))
    if within >= EVEN_SHARE * size / by_step.length:
        return by_step
    return _Pace("epoch", int(epochs[0]), int(epochs[-1] - epochs[0]))


def _open_figures(series: StepSeries, samples: list[HostSample]) -> Finding | None:
    """Figures that pile up. They are counted, so RSS need not have risen above its own drift."""
    weights = [each.figure_bytes for each in samples if each.figure_bytes]
    if not weights:
        return None
    numbers, counts = np.array([(each.step, each.figures or 0) for each in samples]).T
    start, end = len(counts) - 1 - int(counts[::-1].argmin()), int(counts.argmax())
    gained, rises = int(counts[-1] - counts[start]), np.diff(np.maximum.accumulate(counts[start:])) > 0
    has_stopped = numbers[end] <= (numbers[start] + numbers[-1]) / 2
    if gained < _FEWEST_FIGURES or rises.sum() < 3 or has_stopped or gained * weights[-1] < MIB:
        return None
    steps = series.stages[series.stage]
    first, last = np.searchsorted(steps["step"], numbers[[start, end]], side="right") - 1
    epochs = np.nan_to_num(steps["epoch"])[[max(first, 0), last]].astype(int)
    step = int(numbers[start]) + 1
    pace = _Pace("epoch", epochs[0], epochs[1] - epochs[0])
    if pace.length < 3 or gained >= last - first:
        pace = _Pace("step", step, numbers[end] - numbers[start])
    return series.finding(
        "leak",
        "warning",
        f"matplotlib figures are left open, and host memory grows with them by about "
        f"{format_bytes(gained * weights[-1] / pace.length)} {pace}. By step {numbers[-1]}, pyplot keeps "
        f"{counts[-1]:,} figures of about {format_bytes(weights[-1])} each.",
        "Call `plt.close(figure)` once a figure is saved or logged.",
        gained * weights[-1],
        holder="matplotlib figures",
        step=step,
        subject="figures",
    )


DETECTORS = (unheld_host, in_workers)
