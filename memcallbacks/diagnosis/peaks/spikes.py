"""Finds the steps that peak above their neighbours, and their rhythm."""

import numpy as np

from memcallbacks.diagnosis.series import CLEARLY, WINDOW, StepColumns
from memcallbacks.units import MIB

RARE = 1 / 8  # of the steps


def exceeds(level: np.ndarray | float, other: np.ndarray | float, factor: float) -> np.ndarray:
    return np.greater(level, np.maximum(factor * other, other + MIB))


def rhythm_of(steps: StepColumns, at: np.ndarray) -> str | None:
    """How regularly something comes at these positions among a stage's steps, if it does."""
    gaps, epochs = np.diff(at), np.diff(steps["epoch"][at])
    if len(at) >= 2 and epochs[0] >= 1 and (epochs == epochs[0]).all():
        every, count = int(epochs[0]), len(np.unique(steps["epoch"]))
        if every * (len(at) + 1) >= count and (every == 1 or len(at) >= 3):
            return "once an epoch" if every == 1 else f"every {every} epochs"
    if len(at) >= 3:
        period = int(np.bincount(gaps).argmax())
        if (gaps == period).mean() >= 0.6 and period * len(at) >= len(steps) / 3:
            return f"every {period} steps" if period > 1 else "at every step"
    return None


def regular_spikes(steps: StepColumns) -> tuple[np.ndarray, float] | None:
    """The positions of spikes that have a rhythm, and their height."""
    peaks = steps["peak_bytes"]
    around = np.maximum(peaks[:-2], peaks[2:])
    at = np.flatnonzero(exceeds(peaks[1:-1], around, 1.1))
    heights = peaks[at + 1] - around[at]
    if len(at) < 3:
        return None
    tall = heights >= np.quantile(heights, 0.9) / 2
    at, height = at[tall] + 1, float(np.median(heights[tall]))
    # Random batch sizes have local peaks too, but the steps between theirs differ as much.
    others = np.abs(np.diff(np.delete(peaks, at)))
    return (at, height) if len(at) >= 3 and rhythm_of(steps, at) and np.median(others) <= height / 4 else None


def rare_spikes(steps: StepColumns) -> tuple[np.ndarray, float] | None:
    """The positions of the highest step and of those like it, if they are few, and its height."""
    peaks = steps["peak_bytes"]
    if len(peaks) < WINDOW:
        return None
    top = int(peaks.argmax())
    sides = peaks[max(top - WINDOW, 0) : top], peaks[top + 1 : top + 1 + WINDOW]
    usual = max(float(np.median(side)) for side in sides if len(side))
    at = np.flatnonzero(peaks >= (peaks[top] + usual) / 2)
    # A level that rose in the last step, and stayed, has had no time to show as a jump.
    has_passed = not steps["allocated_bytes"][top] - steps["start_bytes"][top] > (peaks[top] - usual) / 2
    is_spike = exceeds(peaks[top], usual, CLEARLY) and len(at) <= RARE * len(peaks) and has_passed
    return (at, peaks[top] - usual) if is_spike else None
