"""Levels that rise and stay up, and the slower steps that may follow."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.series import WARM_UP, StepColumns, StepSeries
from memcallbacks.units import MIB, format_bytes

_CLEARLY = 1.2
_WINDOW = 8  # the fewest steps that show a level, or a pace
_EARLIER = 64  # the steps before a jump that it must stand above
_LEVELS = {
    "allocated_bytes": ("Tensor memory between steps", 0.05, MIB),
    "peak_bytes": ("The steps' peak", 0.1, MIB),
    "rss_bytes": ("The process's RSS", 0.15, 96 * MIB),
}


def jumps(series: StepSeries) -> Iterator[Finding]:
    for column, (title, share, least) in _LEVELS.items():
        steps = series.steady.knowing(column)
        if column == "rss_bytes":
            steps = steps.where((steps["traced"] != 1) & series.has_process)
        lasting = _lasting_jumps(steps[column], share, least)
        found = [jump for jump in lasting if _is_theirs(series, steps, jump[0], column)]
        if not found:
            continue
        index, size = max(found, key=lambda jump: jump[1])
        step = steps.number(index)
        grown = _what_grew(series, step) if column != "rss_bytes" else None
        if grown is not None and grown.get("optimizer", 0) >= size / 2 and grown["had_optimizer"] == 0:
            return  # gradient accumulation put off the optimizer's first step
        before = steps[column][index] - size
        message = f"{title} jumps by {format_bytes(size)} at step {step}, "
        message += f"from {format_bytes(before)}, and stays up."
        if len(found) > 1:
            at = ", ".join(str(steps.number(index)) for index, _ in found[:6]) + ", ..." * (len(found) > 6)
            message += f" It has {len(found)} such jumps, at steps {at}."
        if grown is not None and (most := grown.drop("had_optimizer")).max() >= size / 2:
            message += f" Most of it is in the category `{most.idxmax()}`."
        place, source = ("", None)
        if column == "peak_bytes":
            place, source = series.place_of_peak(steps.where(slice(index, None)))
        advice = (
            f"See what changes at step {step}: layers that are unfrozen, larger batches, a cache or a copy "
            f"of the model. Track with `trace=[{step - 1}, {step}]` and compare `tensors(step=...)` of both."
        )
        message += place
        yield series.finding(
            "jump", "warning", message, advice, size, step=step, source=source, subject=column
        )
        yield from _slower_after(series, step, size)
        return  # the later levels include the earlier ones


def _lasting_jumps(levels: np.ndarray, share: float, least: float) -> list[tuple[int, float]]:
    """Each index from which all levels stand clearly above those just before, and by how much."""
    if len(levels) < WARM_UP + _WINDOW:
        return []
    after = np.minimum.accumulate(levels[::-1])[::-1][1:]
    before = pd.Series(levels).rolling(_WINDOW, min_periods=1).median().to_numpy()[:-1]
    sudden = np.minimum(after - before, after - levels[:-1])
    found = []
    for index in np.flatnonzero(sudden >= np.maximum(share * before, least))[:1000] + 1:
        size, earlier = sudden[index - 1], levels[max(index - _EARLIER, 0) : index]
        later = levels[index : index + _WINDOW]
        if len(earlier) < WARM_UP or len(later) < _WINDOW // 2 + 1:
            continue
        is_level = np.ptp(np.quantile(earlier[-_WINDOW:], [0.25, 0.75])) < size / 2 > later[-1] - later[0]
        if is_level and after[index - 1] - np.quantile(earlier, 0.8) >= size / 2:
            found.append((int(index), float(size)))
    return found


def _is_theirs(series: StepSeries, steps: StepColumns, index: int, column: str) -> bool:
    """Whether a jump is worth a finding: not after a trace or another stage, nor if a variable made it."""
    if column == "rss_bytes":
        return steps.number(index) == steps.number(index - 1) + 1
    size = steps[column][index] - steps[column][index - 1]
    return not any(each.total_bytes >= size / 2 for each in series.unbounded)


def _what_grew(series: StepSeries, step: int) -> pd.Series | None:
    """The change in what each category leaves at a step's end, between the traces around `step`."""
    traced = series.traced(series.stages[series.stage])
    before = [each for each in traced if each.step < step]
    around = before[-1:] + traced[len(before) :][:1]
    if len(around) < 2:
        return None
    left = (each.storages[each.storages["freed_op"].isna()] for each in around)
    sizes = [storages.groupby("category")["size_bytes"].sum().astype(float) for storages in left]
    grown = sizes[1].sub(sizes[0], fill_value=0)
    grown["had_optimizer"] = sizes[0].get("optimizer", 0)
    return grown


def _plain_times(steps: StepColumns, chosen: np.ndarray) -> np.ndarray:
    """The durations of the chosen steps, without the traced ones, which we made slow."""
    return steps["duration_s"][chosen & (steps["traced"] != 1) & (steps["duration_s"] > 0)]


def _slowdown(slow: np.ndarray, usual: np.ndarray) -> str | None:
    if min(len(slow), len(usual)) < _WINDOW // 2:
        return None
    now, then = np.median(slow), np.median(usual)
    if now < _CLEARLY * then or np.quantile(slow, 0.25) <= np.quantile(usual, 0.75):
        return None
    return f"{now * 1e3:.1f} ms against {then * 1e3:.1f} ms ({now / then:.1f}x)"


def _slower_after(series: StepSeries, step: int, size: float) -> Iterator[Finding]:
    steps = series.steady
    after = steps["step"] > step
    if pace := _slowdown(_plain_times(steps, after)[:200], _plain_times(steps, steps["step"] < step)[-200:]):
        message = f"Steps are slower since memory jumped by {format_bytes(size)} at step {step}: {pace}."
        advice = (
            f"Compare `ops(step=...)` of traced steps before and after step {step}, to find the added work."
        )
        yield series.finding("slowdown", "warning", message, advice, size, step=step)


def retries(series: StepSeries) -> Iterator[Finding]:
    steps = series.steady
    retried = steps["alloc_retries"] > 0
    if pace := _slowdown(_plain_times(steps, retried), _plain_times(steps, ~retried)):
        first = steps.number(retried.argmax())
        yield series.finding(
            "slowdown",
            "warning",
            f"In {retried.sum():,} steps from step {first} on, the allocator found the device full, "
            f"emptied its cache and tried again. They take {pace}.",
            "Lower the peak a little, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            None,
            step=first,
            subject="retries",
        )


def reserved_growth(series: StepSeries) -> Iterator[Finding]:
    steps = series.steady.knowing("reserved_bytes").knowing("peak_bytes")
    if series.device == "cpu" or len(steps) < 2 * _WINDOW:
        return
    reserved, early = steps["reserved_bytes"], len(steps) // 8
    start, size = reserved[:early].max(), reserved[-early:].min() - reserved[:early].max()
    needed = np.nanmax(series.of_all_stages("peak_bytes"))
    if size < max(64 * MIB, 0.2 * start) or needed - steps["peak_bytes"][:early].max() > size / 4:
        return
    step = steps.number((reserved > start).argmax())
    yield series.finding(
        "fragmentation",
        "warning",
        f"Reserved memory grows by {format_bytes(size)} from step {step}, to {format_bytes(reserved[-1])}, "
        f"while tensors never need more than {format_bytes(needed)}: "
        "the cached blocks do not fit later requests.",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes.",
        size,
        step=step,
    )


DETECTORS = (jumps, retries, reserved_growth)
