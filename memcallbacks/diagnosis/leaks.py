"""Memory that keeps rising: by the variable that holds it where one was found, else from levels alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memcallbacks.diagnosis.causes import larger_batches, passing, state_bytes
from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.holders import advice_for, every, growths, message_for, outlook, since
from memcallbacks.diagnosis.series import StepColumns, StepSeries
from memcallbacks.store.notes import Note, Oom, Opened, only
from memcallbacks.units import MIB, format_bytes, short_source

_BLOCKS, _FEWEST_STEPS = 6, 18
_LEAST_TENSOR_BYTES = MIB
_FEWEST_STAIRS = 3
_BATCH_COPIES = 8  # what a step leaves behind is at most so many times what its batch has gained
EVEN_SHARE = 1 / 3  # of the mean rise, which each block must have: growth that dies away is no leak


class Rise(NamedTuple):
    """A steady climb of a level."""

    start: int  # the index of the last value before it
    size: float


class Climb(NamedTuple):
    """A rise of tensor memory by `gain` in every `period` steps or epochs."""

    start: int  # the index of the last value before it
    size: float
    gain: float
    period: float = 1
    unit: str = "step"


def held(rank: int, notes: list[Note]) -> Iterator[Finding]:
    # Of a variable's verdicts in several fits, the worst counts.
    mildest_first = sorted(growths(notes), key=lambda h: (h.is_leak, h.verdict != "bounded", h.total_bytes))
    found = list({(growth.holder, growth.scope): growth for growth in mildest_first}.values())
    # Backpropagation through several steps ties every variable of the loop to the same graphs.
    tied = [growth for growth in found if growth.form == "graph" and growth.verdict == "accumulation"]
    repeats = sorted(tied, key=lambda growth: -growth.graphs)[1:]
    for growth in found:
        if growth.verdict != "bounded" and growth not in repeats:
            yield Finding(
                growth.verdict,
                "warning" if growth.is_leak else "info",
                message_for(growth),
                advice_for(growth),
                growth.holder,
                growth.source,
                growth.total_bytes,
                rank,
                growth.device,
                growth.first_step,
                subject=f"{growth.holder} {growth.scope}",
            )


def rise_of(levels: np.ndarray, least: float) -> Rise | None:
    """The rise of at least `least` that the levels end with, if their floor climbs evenly to a new height."""
    length = len(levels)
    while length >= _FEWEST_STEPS:
        floors = np.array([block.min() for block in np.array_split(levels[-length:], _BLOCKS)])
        rises, size = np.diff(floors), floors[-1] - floors[0]
        if size >= least and rises.min() >= EVEN_SHARE * rises.mean():
            # It began somewhere after the start of the longer stretch that was tried last.
            start = len(levels) - 1 - int(levels[-length * 3 // 2 :][::-1].argmin())
            # The last tooth of a saw rises too, but no higher than the teeth before it.
            is_new = not start or floors[-1] > np.quantile(levels[:start], 0.9) + size / 4
            return Rise(start, levels[-3:].min() - levels[start]) if is_new else None
        length = length * 2 // 3
    return None


def _stairs(floors: np.ndarray, times: np.ndarray, unit: str) -> Climb | None:
    """The like stairs that a level's floor takes at even times, up to its end."""
    lasting = np.minimum.accumulate(floors[::-1])[::-1]
    rises = np.diff(lasting)
    if len(rises) < _FEWEST_STAIRS:
        return None
    at = np.flatnonzero(rises > np.sort(rises)[-_FEWEST_STAIRS] / 2)
    if len(at) < _FEWEST_STAIRS:
        return None
    gain, period = float(np.median(rises[at])), float(np.median(np.diff(times[at + 1])))
    # What came before the rhythm, or was much larger, has another cause.
    at = at[rises[at] < 2 * gain]
    is_late = np.abs(np.diff(times[at + 1]) - period) > period / 4
    at = at[np.flatnonzero(is_late)[-1] + 1 :] if is_late.any() else at
    if len(at) < _FEWEST_STAIRS or times[-1] - times[at[-1] + 1] > 1.25 * period:
        return None
    size = float(rises[at].sum())
    # A saw's last tooth rises too, and random batches leave a floor that rises towards its end.
    is_floor = np.quantile((floors - lasting)[at[0] :], 0.25) < gain / 4
    is_new = lasting[-1] > np.quantile(floors[: at[0] + 1], 0.9) + size / 2
    return Climb(int(at[0]), size, gain, period, unit) if is_floor and is_new and size >= MIB else None


def _by_epoch(steps: StepColumns, levels: np.ndarray) -> Climb | None:
    """A climb that comes between epochs."""
    starts = np.flatnonzero(np.diff(steps["epoch"], prepend=-1) != 0)
    if len(starts) <= _FEWEST_STAIRS:
        return None
    climb = _stairs(np.minimum.reduceat(levels, starts), steps["epoch"][starts], "epoch")
    if climb is None:
        return None
    epochs = [each for each in np.split(levels, starts[1:])[climb.start :][-64:] if len(each) > 1]
    drifts = [each[len(each) // 2 :].min() - each[: len(each) // 2].min() for each in epochs]
    is_between = not drifts or np.median(drifts) < climb.gain / climb.period / 4
    return climb._replace(start=int(starts[climb.start + 1]) - 1) if is_between else None


def _by_step(steps: StepColumns, levels: np.ndarray) -> Climb | None:
    if (climb := _stairs(levels, steps["step"], "step")) and climb.period >= 4:
        return climb
    if (rise := rise_of(levels, _LEAST_TENSOR_BYTES)) is None:
        return None
    size = levels[-1] - levels[rise.start]
    size = size if size < 1.5 * rise.size else rise.size  # the last batch may have been a large one
    return Climb(rise.start, size, size / (steps.number(-1) - steps.number(rise.start)))


def unheld_climb(series: StepSeries) -> tuple[StepColumns, Climb] | None:
    """A climb of tensor memory that neither a variable, the models' state nor the batches explain."""
    # What a step has made is still there when it runs out of memory.
    failed = [error.step for error in only(Oom, series.notes) if error.step is not None]
    steps = series.stages[series.stage].knowing("allocated_bytes")
    steps = steps.where(~np.isin(steps["step"], failed))
    # The profiler misses the frees of other threads, which then look like a leak.
    if series.device == "cpu" and any(fit.engine == "profiler" for fit in only(Opened, series.notes)):
        steps = steps.where(steps["peak_exact"] == 1)
    if not len(series.steady) or any(growth.form == "cycle" for growth in series.growths):
        return None
    levels = steps["allocated_bytes"] - state_bytes(series, steps["step"])
    if (climb := _by_epoch(steps, levels)) is None:
        is_steady = steps["step"] >= series.steady.number(0)
        steps, levels = steps.where(is_steady), levels[is_steady]
        climb = _by_step(steps, levels)
    named = sum(growth.total_bytes for growth in series.growths if growth.device == series.device)
    if climb is None or named >= climb.size / 3:
        return None
    climbing = slice(max(climb.start - 2, 0), None)
    return (
        None if _follows_batches(series, steps.where(climbing), levels[climbing], climb) else (steps, climb)
    )


def _follows_batches(series: StepSeries, steps: StepColumns, levels: np.ndarray, climb: Climb) -> bool:
    """Whether the level only rose because batches got larger, and so leave more behind."""
    above = passing(steps)
    alike = np.diff(above) == 0
    if not climb.period > 1 and climb.unit == "step" and np.diff(levels)[alike].sum() >= climb.size / 2:
        return False
    third = max(len(steps) // 3, 1)
    if np.median(above[-third:]) - np.median(above[:third]) > climb.size:
        return True
    larger = larger_batches(series, steps.where(slice(third)), steps.where(slice(-third, None)))
    return larger is not None and _BATCH_COPIES * larger[0] >= climb.size


def unheld_tensors(series: StepSeries) -> Iterator[Finding]:
    if (found := unheld_climb(series)) is None:
        return
    steps, climb = found
    is_by_epoch = climb.unit == "epoch"
    first = climb.start + (not is_by_epoch)
    room = steps["device_total_bytes"][-1] - steps["peak_bytes"][-1]
    has_run_out = any(
        error.fit == series.fit and error.next_step > steps.number(-1) for error in only(Oom, series.notes)
    )
    left = room / climb.gain * climb.period if room > 0 and not has_run_out else None
    maker, source = "", None
    if not is_by_epoch:
        maker, source = _likely_maker(series, steps.where(slice(first, None)), climb.gain)
    yield series.finding(
        "leak",
        "warning",
        f"Tensor memory has grown by {format_bytes(climb.gain)} {every(climb.period, climb.unit)} "
        f"{since(steps.number(first), int(steps['epoch'][first]) if is_by_epoch else None)}, "
        f"{format_bytes(climb.size)} in all, and no variable of yours was found to hold it.{maker}"
        + outlook(left, series.device, climb.unit),
        f"Call `memcallbacks.live_tensors()` in two {climb.unit}s and compare. "
        "What it does not list is held by a graph (`retain_graph`, `create_graph`) or by an extension.",
        climb.size,
        source=source,
        step=steps.number(first),
        subject="tensors",
    )


def _likely_maker(series: StepSeries, steps: StepColumns, rate: float) -> tuple[str, str | None]:
    if not (traced := series.traced(steps)):
        return "", None
    step, storages = traced[-1].step, traced[-1].storages
    left = storages[storages["born_op"].notna() & storages["freed_op"].isna()]
    left = left[~left["category"].isin(["gradient", "optimizer"])].dropna(subset=["op", "source"])
    if left.empty:
        return "", None
    sizes = left.groupby(["op", "source"])["size_bytes"].sum()
    # A variable that each step overwrites leaves a tensor behind too, so several of the right size all count.
    likely = sizes[sizes.between(rate / 2, rate * 2)].index[:3]
    if likely.empty:
        return "", None
    makers = ", ".join(f"{op} at {short_source(source)}" for op, source in likely)
    only_source = likely[0][1] if len(likely) == 1 else None
    return f" Step {step} leaves about that much behind from {makers}.", only_source


DETECTORS = (unheld_tensors,)
