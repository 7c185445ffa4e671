"""Peaks that pass: spikes, surges, and peaks in odd places."""

from collections.abc import Iterator

import numpy as np

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.series import WARM_UP, StepSeries
from memcallbacks.store.notes import Opened, only
from memcallbacks.units import MIB, format_bytes, short_source

_CLEARLY, _SOMEWHAT = 1.2, 1.05
_WINDOW = 8  # the fewest steps that show a level, or a pace


def _exceeds(level: np.ndarray | float, other: np.ndarray | float, factor: float) -> np.ndarray:
    return np.greater(level, np.maximum(factor * other, other + MIB))


def _nanmax(values: np.ndarray) -> float:
    return float(np.fmax.reduce(values, initial=np.nan))


def spikes(series: StepSeries) -> Iterator[Finding]:
    steps = series.steady.knowing("peak_bytes")
    peaks = steps["peak_bytes"]
    around = np.maximum(peaks[:-2], peaks[2:])
    at = np.flatnonzero(_exceeds(peaks[1:-1], around, 1.1))
    heights = peaks[at + 1] - around[at]
    if len(at) >= 3:
        tall = heights >= np.quantile(heights, 0.9) / 2
        at, heights = at[tall] + 1, heights[tall]
    if len(at) < 3:
        return
    gaps = np.diff(at)
    period, height = int(np.bincount(gaps).argmax()), float(np.median(heights))
    # Random batch sizes have local peaks too, but the steps between theirs differ as much.
    others = np.abs(np.diff(np.delete(peaks, at)))
    if (gaps == period).mean() < 0.6 or period * len(at) < len(peaks) / 3 or np.median(others) > height / 4:
        return
    whole = series.stages[series.stage]  # the warm-up is traced, and may have a spike
    place, source = series.place_of_peak(whole.where(whole["peak_bytes"] >= peaks[at].min() - height / 2))
    first = steps.number(at[0])
    where = f"the code at {short_source(source)}" if source else f"what runs every {period} steps"
    yield series.finding(
        "spike",
        "info",
        f"The peak is {format_bytes(height)} higher every {period} steps: {len(at):,} times from "
        f"step {first}, up to {format_bytes(peaks[at].max())}.{place}",
        f"These steps decide whether the run fits. Give {where} a part of the batch at a time.",
        height,
        step=first,
        source=source,
    )


def surge(series: StepSeries) -> Iterator[Finding]:
    steps = series.stages[series.stage].knowing("peak_bytes")
    peaks = steps["peak_bytes"]
    if len(steps) < _WINDOW:
        return
    later = steps["epoch"] > steps["epoch"][0]
    period = "first epoch peaks" if later.any() else "first steps peak"
    start = int(later.argmax()) or WARM_UP
    early, rest = peaks[:start].max(), peaks[start:].max()
    # With fewer later steps than early ones, the largest batch may simply not have come again.
    if len(peaks) < 2 * start or not _exceeds(early, rest, _CLEARLY):
        return
    step = steps.number(peaks.argmax())
    place, source = series.place_of_peak(steps.where(steps["step"] == step))
    message = f"The {period} at {format_bytes(early)}, in step {step}; "
    message += f"later steps need {format_bytes(rest)}.{place}"
    advice = "Move what runs only once, such as initialising from data or compiling, before training."
    if series.device.startswith("cuda") and any(note.cudnn_benchmark for note in only(Opened, series.notes)):
        message += " `cudnn.benchmark` was on: it tries the largest workspace that fits for each new shape."
        advice = "It adapts to the free memory. `torch.backends.cudnn.benchmark = False` turns it off."
    yield series.finding("surge", "info", message, advice, early - rest, step=step, source=source)


def outside_training(series: StepSeries) -> Iterator[Finding]:
    """A peak that is set in validation, or between steps."""
    if "train" not in series.stages:
        return
    level = _nanmax(series.stages["train"]["peak_bytes"])
    is_growing = any(each.total_bytes > level / 20 for each in series.unbounded)
    val = series.stages.get("val")
    if val and not is_growing and _exceeds(peak := _nanmax(val["peak_bytes"]), level, _SOMEWHAT):
        step = val.number(np.nanargmax(val["peak_bytes"]))
        place, source = series.place_of_peak(val)
        message = f"Validation peaks at {format_bytes(peak)}, in step {step}; "
        message += f"training needs {format_bytes(level)}.{place}"
        advice = "Use a smaller validation batch, and run validation under `torch.no_grad()`."
        yield series.finding(
            "validation_peak", "info", message, advice, peak - level, step=step, source=source
        )

    level = _nanmax(series.of_all_stages("peak_bytes"))
    numbers, gaps = series.of_all_stages("step"), series.of_all_stages("gap_peak_bytes")
    gaps[numbers.argmin()] = np.nan  # what comes before the first step is set-up
    peak, step = _nanmax(gaps), numbers[np.nan_to_num(gaps).argmax()]
    epochs = series.run.log("epochs", series.rank, ["fit", "device", "peak_bytes", "peak_step"])
    for row in epochs.to_pylist():
        is_ours = (row["fit"], row["device"]) == (series.fit, series.device)
        if is_ours and (row["peak_step"] or 0) > numbers.min() and not (row["peak_bytes"] or 0) <= peak:
            peak, step = row["peak_bytes"] or 0, row["peak_step"]
    if _exceeds(peak, level, _SOMEWHAT):
        yield series.finding(
            "gap_peak",
            "info",
            f"The peak of {format_bytes(peak)} is between steps, next to step {step:.0f}; the steps need "
            f"{format_bytes(level)}.",
            "Put `memcallbacks.region(...)` around what runs there: loading, metrics or saving.",
            peak - level,
            step=int(step),
        )


DETECTORS = (spikes, surge, outside_training)
