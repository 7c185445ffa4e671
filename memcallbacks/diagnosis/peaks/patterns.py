"""Peaks that pass: spikes, surges, and peaks in odd places."""

from collections.abc import Iterator

import numpy as np

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.peaks.causes import (
    GATHERED_ADVICE,
    Place,
    cause_in_step,
    gathered,
    how_to_see,
    row_of,
)
from memcallbacks.diagnosis.peaks.spikes import exceeds, rare_spikes, regular_spikes, rhythm_of
from memcallbacks.diagnosis.series import CLEARLY, WARM_UP, WINDOW, StepColumns, StepSeries
from memcallbacks.store.notes import NeedlessGraph, Oom, Opened, only
from memcallbacks.store.schema import GAP_PEAK_SITE, PEAK_SITE
from memcallbacks.units import format_bytes

_SOMEWHAT = 1.05


def _nanmax(values: np.ndarray) -> float:
    return float(np.fmax.reduce(values, initial=np.nan))


def _completed(series: StepSeries, stage: str) -> StepColumns:
    """A stage's steps that have a peak, without those that ran out of memory, which have their own report."""
    steps = series.stages[stage].knowing("peak_bytes")
    failed = [note.step for note in only(Oom, series.notes) if note.step is not None]
    return steps.where(~np.isin(steps["step"], failed)) if failed else steps


def spikes(series: StepSeries) -> Iterator[Finding]:
    """Steps of the main stage that peak above their neighbours, and a surge at its start."""
    steps = _completed(series, series.stage)
    warm_up = len(steps) - int(np.isin(steps["step"], series.steady["step"]).sum())
    if regular := regular_spikes(steps.where(slice(warm_up, None))):
        at, height = regular[0] + warm_up, regular[1]
        yield _spike(series, steps, at, height)
        steps = steps.where(~np.isin(np.arange(len(steps)), at))  # a higher one may hide among the rest
        rare = rare_spikes(steps)
        rare = rare if rare and rare[1] > 2 * height else None
    else:
        rare = rare_spikes(steps)
    surge = _surge(series, steps)
    if rare:
        at, height = rare
        cause = cause_in_step(series, steps, int(steps["peak_bytes"].argmax()))
        is_start_up = at[-1] < warm_up or (surge is not None and _benchmarks(series))
        if cause.is_batch or not is_start_up:
            yield _spike(series, steps, at, height, subject="rare")
            return
    if surge:
        yield surge


def _spike(
    series: StepSeries, steps: StepColumns, at: np.ndarray, height: float, subject: str = ""
) -> Finding:
    peaks, rhythm, top = steps["peak_bytes"], rhythm_of(steps, at), int(at[steps["peak_bytes"][at].argmax()])
    cause = cause_in_step(series, steps, top)
    if rhythm and not cause.source and not cause.is_batch and len(traced := at[steps["traced"][at] == 1]):
        cause = cause_in_step(series, steps, top := int(traced[0]))  # on the profiler, one stands for all
    if rhythm and not (cause.is_batch and len(at) < 3):
        step = steps.number(at[0])
        message = f"The peak is {format_bytes(height)} higher {rhythm}: {len(at):,} times from step {step}, "
        message += f"up to {format_bytes(peaks[at].max())}."
    else:
        step = steps.number(top)
        message = f"The peak is {format_bytes(peaks[top])} in step {step}, {format_bytes(height)} above the "
        message += "steps around it."
        message += f" It is that high, or nearly, in {len(at):,} steps." if len(at) > 1 else ""
    if cause.source:
        fallback = f"See what differs there: compare `tensors(step={steps.number(top)})` with another step's."
    else:
        fallback = how_to_see(series, steps.number(top))
    kind = "large_batch" if cause.is_batch and subject else "spike"
    return series.finding(
        kind,
        "info",
        message + cause.evidence,
        cause.advice or fallback,
        height,
        step=step,
        source=cause.source,
        subject=subject,
    )


def _benchmarks(series: StepSeries) -> bool:
    was_on = any(each.cudnn_benchmark for each in only(Opened, series.notes))
    return was_on and series.device.startswith("cuda")


def _surge(series: StepSeries, steps: StepColumns) -> Finding | None:
    peaks = steps["peak_bytes"]
    if len(steps) < WINDOW:
        return None
    later = steps["epoch"] > steps["epoch"][0]
    period = "first epoch peaks" if later.any() else "first steps peak"
    start = int(later.argmax()) or WARM_UP
    early, rest = peaks[:start].max(), peaks[start:].max()
    # With fewer later steps than early ones, the largest batch may simply not have come again.
    if len(peaks) < 2 * start or not exceeds(early, rest, CLEARLY):
        return None
    step, cause = steps.number(peaks.argmax()), cause_in_step(series, steps, int(peaks.argmax()))
    message = f"The {period} at {format_bytes(early)}, in step {step}; "
    message += f"later steps need {format_bytes(rest)}.{cause.evidence}"
    advice = "Move what runs only once, such as initialising from data or compiling, before training."
    if cause.is_batch:
        advice = str(cause.advice)
    elif _benchmarks(series):
        message += " `cudnn.benchmark` was on: it tries the largest workspace that fits for each new shape."
        advice = "It adapts to the free memory. `torch.backends.cudnn.benchmark = False` turns it off."
    return series.finding("surge", "info", message, advice, early - rest, step=step, source=cause.source)


def validation_peak(series: StepSeries) -> Iterator[Finding]:
    if "train" not in series.stages or "val" not in series.stages:
        return
    val, level = _completed(series, "val"), _nanmax(series.stages["train"]["peak_bytes"])
    peak = _nanmax(val["peak_bytes"])
    if not exceeds(peak, level, _SOMEWHAT):
        return
    top, rare = int(val["peak_bytes"].argmax()), rare_spikes(val)
    step, cause = val.number(top), cause_in_step(series, val, top)
    if not rare and any(each.total_bytes > level / 20 for each in series.unbounded):
        return  # the finding on that variable explains it
    message = (
        f"Validation peaks at {format_bytes(peak)}, in step {step}; training needs {format_bytes(level)}."
    )
    if rare:
        rhythm = rhythm_of(val, rare[0])
        message += (
            f" That is a spike of {format_bytes(rare[1])}{f', which comes {rhythm}' if rhythm else ''}."
        )
    size, sentence = gathered(series, step, "start_bytes")
    held = val["start_bytes"][top]
    if size >= (peak - level) / 3 and not rare:
        message, advice = message + sentence, GATHERED_ADVICE
    elif cause.advice and (rare or not cause.is_batch):
        advice = cause.advice
    elif rare and not cause.source:
        advice = how_to_see(series, step)
    elif any((note.fit, note.stage) == (series.fit, "val") for note in only(NeedlessGraph, series.notes)):
        message += " It builds a graph for a backward pass."
        advice = "Run validation under `torch.no_grad()`."
    elif held > max(level, 0.75 * peak):
        message += f" Of that, {format_bytes(held)} was there before the step began."
        advice = f"Free what validation does not need. `tensors('start', step={step})` lists what was there."
    elif (row_of(series, step, ["batch_shape"]).get("batch_shape") or [None])[0] == 1:
        advice = "The batch has one sample. Validate on smaller inputs, or on a part of each at a time."
    else:
        advice = "Use a smaller validation batch."
    yield series.finding(
        "validation_peak",
        "info",
        message + cause.evidence,
        advice,
        peak - level,
        step=step,
        source=cause.source,
    )


def gap_peak(series: StepSeries) -> Iterator[Finding]:
    """A peak that is set between steps, or after the last one."""
    if "train" not in series.stages:
        return
    level = _nanmax(series.of_all_stages("peak_bytes"))
    numbers, gaps = series.of_all_stages("step"), series.of_all_stages("gap_peak_bytes")
    gaps[numbers.argmin()] = np.nan  # what comes before the first step is set-up
    peak, step = _nanmax(gaps), int(numbers[np.nan_to_num(gaps).argmax()])
    before, last_row = step - 1, None
    columns = ["fit", "device", "peak_bytes", "peak_step", *PEAK_SITE]
    spans = [
        row
        for name in ("epochs", "fits")
        for row in series.run.log(name, series.rank, columns).to_pylist()
        if (row["fit"], row["device"]) == (series.fit, series.device)
        and (row["peak_step"] or 0) > numbers.min()
    ]
    for row in spans:  # only these have the time after the last step
        if not (row["peak_bytes"] or 0) <= peak:
            peak, step, before, last_row = row["peak_bytes"] or 0, row["peak_step"], row["peak_step"], row
    if not exceeds(peak, level, _SOMEWHAT):
        return
    place = Place.of(last_row) if last_row else Place.of(row_of(series, step, GAP_PEAK_SITE), "gap_peak_")
    message = f"The peak of {format_bytes(peak)} is between steps, next to step {step}; the steps need "
    message += f"{format_bytes(level)}.{f' It is reached {place}.' if place.is_known else ''}"

    train, bar = series.stages["train"], (peak + level) / 2
    ends_high = any((row["peak_bytes"] or 0) >= bar and row["peak_step"] == numbers.max() for row in spans)
    follow = np.append(numbers[gaps >= bar], [numbers.max() + 1] * ends_high)
    at = np.unique(np.searchsorted(train["step"], follow).clip(1) - 1)  # the training step before each
    if rhythm := rhythm_of(train, at):
        message += f" Such a spike comes {rhythm}."
    size, sentence = gathered(series, before, "allocated_bytes")
    if size >= (peak - level) / 2:
        message, advice = message + sentence, GATHERED_ADVICE
    elif place.is_known:
        advice = place.advice
    else:
        advice = "Put `memcallbacks.region(...)` around what runs there: loading, metrics or saving."
    yield series.finding("gap_peak", "info", message, advice, peak - level, step=step, source=place.source)


DETECTORS = (spikes, validation_peak, gap_peak)
