"""The harmless reasons for memory to rise: the models' own state grows, or the steps get more to do."""

from math import prod

import numpy as np

from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.diagnosis.series import StepColumns, StepSeries
from memcallbacks.store.notes import Growth, Oom, only

_ELEMENT_BYTES = 4


def state_bytes(series: StepSeries, steps: np.ndarray) -> np.ndarray:
    """The most that parameters, gradients and optimizer state had taken by these steps. 0 if unknown."""
    notes = only(Growth, series.notes)
    ours = [
        each for each in notes if (each.form, each.fit, each.device) == ("state", series.fit, series.device)
    ]
    if not ours:
        return np.zeros(len(steps))
    latest = np.searchsorted([each.first_step or 0 for each in ours], steps, side="right") - 1
    return np.array([each.tensor_bytes for each in ours], dtype=float)[np.maximum(latest, 0)]


def ran_out(series: StepSeries, steps: StepColumns) -> np.ndarray:
    """Which steps ran out of memory. All that they had made is in the level that they end at."""
    return np.isin(steps["step"], [error.step for error in only(Oom, series.notes) if error.step is not None])


def passing(steps: StepColumns) -> np.ndarray:
    """What each step needs above the level that it ends at."""
    return steps["peak_bytes"] - steps["allocated_bytes"]


def larger_batches(series: StepSeries, before: StepColumns, after: StepColumns) -> tuple[float, str] | None:
    """About how many more bytes the later steps work on, and a sentence with the evidence."""
    then, now = series.batch_shapes(before), series.batch_shapes(after)
    if then and now:
        sizes = [np.array([prod(shape) for shape in shapes]) for shapes in (then, now)]
        if _stands_above(*sizes) and (gain := np.median(sizes[1]) - np.median(sizes[0])) > 0:
            typical = (" x ".join(map(str, sorted(each, key=prod)[len(each) // 2])) for each in (then, now))
            return gain * _ELEMENT_BYTES, "The batches are larger: from {} to {}.".format(*typical)
    early, late = around(series, before.number(-1), max(after.number(0), before.number(-1) + 1))
    if not early or not late or not _stands_above(passing(before), passing(after)):
        return None
    if list(early.ops["op"]) != list(late.ops["op"]):
        return None
    gain = late.ops["alloc_bytes"].sum() - early.ops["alloc_bytes"].sum()
    is_larger = gain > 0.02 * early.ops["alloc_bytes"].sum()
    # The traces span only a part of these steps.
    gain *= max((after.number(-1) - before.number(0)) / (late.step - early.step), 1)
    return (gain, "The steps run the same operators on larger tensors.") if is_larger else None


def around(series: StepSeries, last: int, first: int) -> tuple[TracedStep | None, TracedStep | None]:
    """The nearest traced steps up to `last`, and from `first` on."""
    traced = series.traced(series.stages[series.stage])
    early = next((each for each in reversed(traced) if each.step <= last), None)
    return early, next((each for each in traced if each.step >= first), None)


def _stands_above(then: np.ndarray, now: np.ndarray) -> bool:
    """Whether values are no lower than before, by more than chance would have it."""
    return bool(np.quantile(now, 0.25) >= np.quantile(then, 0.75))
