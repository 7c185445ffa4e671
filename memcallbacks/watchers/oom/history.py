"""What the steps before an out-of-memory error say about the one that failed."""

from collections import deque
from dataclasses import replace
from math import prod
from typing import NamedTuple

from memcallbacks.diagnosis.peaks.batches import Shape, TracedShapes, median_shape
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.notes import Oom
from memcallbacks.store.schema import StepRow

_KEPT, _FEWEST = 1024, 3


class _Step(NamedTuple):
    """One device in one step."""

    number: int
    shape: Shape | None
    peak_bytes: int


class History:
    """The last steps of each stage and device. There may be no memory left to read the stored ones."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, str], deque[_Step]] = {}
        self._first: list[StepRow] = []  # of the stage's present pass
        self._last: list[StepRow] = []
        self._traced = TracedShapes()  # the last that has an input

    def add(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        if not self._first or self._first[0]["stage"] != rows[0]["stage"]:
            self._first = rows
        self._last = rows
        if (shape := rows[0]["batch_shape"]) is None and decoded:
            traced = TracedShapes.of(decoded.storages)
            shape, self._traced = traced.batch(self._traced), traced if traced.input else self._traced
        for row in rows:
            if (place := (row["stage"], row["device"])) not in self._steps:
                self._steps[place] = deque(maxlen=_KEPT)
            self._steps[place].append(_Step(row["step"], shape, row["peak_bytes"] or 0))

    def discard_last(self) -> None:
        """Forget a step that failed, which would pass for one that fits."""
        for row in self._last:
            self._steps[row["stage"], row["device"]].pop()

    def complete(self, note: Oom, input_shape: Shape | None) -> Oom:
        """Add what the evaluation has gathered, and how the batch compares. Call it before `discard_last`."""
        for first, last in zip(self._first, self._last, strict=False):
            if (
                last["device"] == note.device
                and last["stage"] != "train"
                and last["step"] - first["step"] >= 2
            ):
                note = replace(note, gathered_bytes=(last["start_bytes"] or 0) - (first["start_bytes"] or 0))
        *earlier, failed = self._steps.get((str(note.stage), str(note.device))) or [None]
        if failed is None or failed.number != note.step:
            return note
        shape = failed.shape or input_shape
        alike = [each for each in earlier if each and each.shape and shape and len(each.shape) == len(shape)]
        if shape is None or not alike:
            return replace(note, batch_shape=shape)
        alike.sort(key=lambda each: (prod(each.shape or ()), each.peak_bytes))
        is_unusual = len(alike) >= _FEWEST and prod(shape) > prod(alike[-1].shape or ())
        median = median_shape([each.shape or () for each in alike]) if is_unusual else None
        return replace(
            note,
            batch_shape=shape,
            median_batch_shape=median,
            expected_peak_bytes=_expected(alike, prod(shape)),
        )


def _expected(by_size: list[_Step], size: int) -> int | None:
    """The peak for a batch of this size: that of the next larger one, or else along a line through two."""
    points = [(prod(each.shape or ()), each.peak_bytes) for each in by_size]
    if larger := [each for each, _ in points if each >= size]:
        return max(peak for each, peak in points if each == larger[0])
    (low, low_peak), (high, high_peak) = points[(len(points) - 1) // 2], points[-1]
    if len(points) < _FEWEST or low == high or low_peak >= high_peak:
        return None
    return high_peak + (high_peak - low_peak) * (size - high) // (high - low)
