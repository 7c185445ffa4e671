"""Memory that keeps rising: by the variable that holds it where one was found, else from levels alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.holders import advice_for, growths, message_for, outlook
from memcallbacks.diagnosis.series import StepColumns, StepSeries
from memcallbacks.store.notes import Note, Opened, only
from memcallbacks.units import MIB, format_bytes, short_source

_BLOCKS, _FEWEST_STEPS = 6, 18
_LEAST_TENSOR_BYTES = MIB
EVEN_SHARE = 1 / 3  # of the mean rise, which each block must have: growth that dies away is no leak


class Rise(NamedTuple):
    """A steady climb of a level."""

    start: int  # the index of the last value before it
    size: float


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


def unheld_tensors(series: StepSeries) -> Iterator[Finding]:
    steps = series.steady.knowing("allocated_bytes")
    # The profiler misses the frees of other threads, which then look like a leak.
    if series.device == "cpu" and any(fit.engine == "profiler" for fit in only(Opened, series.notes)):
        steps = steps.where(steps["peak_exact"] == 1)
    levels = steps["allocated_bytes"]
    rise = rise_of(levels, _LEAST_TENSOR_BYTES)
    if rise is None or any(growth.form == "cycle" for growth in series.growths):
        return
    size = levels[-1] - levels[rise.start]
    named = sum(growth.total_bytes for growth in series.growths if growth.device == series.device)
    # Batches that get longer leave more behind too, but their steps grow by more than that.
    passing = (steps["peak_bytes"] - levels)[rise.start :]
    third = max(len(passing) // 3, 1)
    if named >= size / 3 or np.median(passing[-third:]) - np.median(passing[:third]) > size:
        return
    rate = size / (steps.number(-1) - steps.number(rise.start))
    room = steps["device_total_bytes"][-1] - steps["peak_bytes"][-1]
    maker, source = _likely_maker(series, steps.where(slice(rise.start + 1, None)), rate)
    yield series.finding(
        "leak",
        "warning",
        f"Tensor memory grows by {format_bytes(rate)} a step from step {steps.number(rise.start + 1)}, "
        f"{format_bytes(size)} in all, and no variable of yours was found to hold it.{maker}"
        + outlook(room / rate if room > 0 else None, series.device),
        "Call `memcallbacks.live_tensors()` at two steps and compare. What it does not list is held by a "
        "graph (`retain_graph`, `create_graph`) or by an extension.",
        size,
        source=source,
        step=steps.number(rise.start + 1),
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
