"""What is kept of a growing run, in a space that does not grow. A row that is added twice counts once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memcallbacks.store.notes import Note, Status
from memcallbacks.store.run_data import RunData, empty, of_step
from memcallbacks.units import max_known

STRETCHES = 1024
# Each curve is the highest of some columns.
CURVES = {
    "peak": ("peak_bytes", "gap_peak_bytes"),
    "level": ("allocated_bytes",),
    "reserved": ("reserved_bytes", "peak_reserved_bytes"),
    "rss": ("rss_bytes", "rss_peak_bytes"),
}
_LATEST = ["step", "stage", "allocated_bytes", "reserved_bytes", "device_total_bytes", "rss_bytes"]


@dataclass
class Levels:
    """One rank's levels on one device: those of its `latest` step, and the highest in each stretch of steps.

    `highs` has a row for each of `CURVES`, in which unknown is NaN.
    """

    global_rank: int
    device: str
    latest: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(_LATEST))
    peak_bytes: int | None = None
    stride: int = 1
    highs: np.ndarray = field(default_factory=lambda: np.full((len(CURVES), STRETCHES), np.nan))

    def add_steps(self, rows: pa.Table) -> None:
        last = rows.select(_LATEST).slice(len(rows) - 1).to_pylist()[0]
        if (last["step"] or 0) >= (self.latest["step"] or 0):
            self.latest = last
        self.add(rows, "step", CURVES)

    def add(self, rows: pa.Table, step: str, curves: dict[str, Any]) -> None:
        """Raise some of the curves, at the steps that a column names."""
        peaks = (pc.max(rows[column]).as_py() for column in curves["peak"])
        self.peak_bytes = max_known([self.peak_bytes, *peaks])
        steps = rows[step].to_numpy()
        placed = steps >= 0
        steps = steps[placed].astype(np.int64)
        while steps.max(initial=0) >= self.stride * STRETCHES:
            halved = np.fmax(self.highs[:, ::2], self.highs[:, 1::2])
            self.highs, self.stride = np.hstack([halved, np.full_like(halved, np.nan)]), 2 * self.stride
        for highs, name in zip(self.highs, CURVES, strict=True):
            for column in curves.get(name, ()):
                np.fmax.at(highs, steps // self.stride, rows[column].to_numpy()[placed].astype(float))

    def curve(self, name: str, last_step: int, width: int) -> np.ndarray:
        """The highest level in each of `width` equal parts of the steps from 0 to `last_step`."""
        highs = self.highs[list(CURVES).index(name)]
        starts = np.array([n * (last_step + 1) // width // self.stride for n in range(width)])
        return np.fmax.reduceat(np.append(highs, np.nan), np.minimum(starts, STRETCHES))


class Digest(RunData):
    """A run with only the rows that decide its `peak` and its `oom`, and with each device's `levels`."""

    def __init__(self, run: RunData) -> None:
        self._run, self.path, self.manifest = run, run.path, run.manifest
        self._rows: dict[tuple[str, int], pa.Table] = {}
        self.levels: dict[tuple[int, str], Levels] = {}

    def add(self, name: str, rank: int, rows: pa.Table) -> None:
        devices = rows["device"].unique().to_pylist()
        for device in filter(None, devices):
            if (rank, device) not in self.levels:
                self.levels[rank, device] = Levels(rank, device)
            own = rows if len(devices) == 1 else rows.filter(pc.equal(rows["device"], device))
            if name == "steps":
                self.levels[rank, device].add_steps(own)
            else:  # an epoch or a fit may peak outside its steps
                self.levels[rank, device].add(own, "peak_step", {"peak": ["peak_bytes"]})
        if (name, rank) in self._rows:
            rows = pa.concat_tables([self._rows[name, rank], rows])
        self._rows[name, rank] = _deciding_steps(rows) if name == "steps" else _deciding_spans(rows)

    def log(
        self, name: str, rank: int, columns: Sequence[str] | None = None, step: int | None = None
    ) -> pa.Table:
        if (name, rank) not in self._rows:
            return empty(name, columns)
        table = of_step(self._rows[name, rank], step)
        return table if columns is None else table.select(list(columns))

    def ranks(self) -> list[int]:
        return self._run.ranks()

    def status(self, rank: int) -> Status:
        return self._run.status(rank)

    def notes(self, rank: int) -> list[Note]:
        return self._run.notes(rank)

    def traced_steps(self, rank: int) -> list[int]:
        return self._run.traced_steps(rank)

    def trace(self, name: str, rank: int, step: int) -> pa.Table:
        return self._run.trace(name, rank, step)


def _deciding_steps(rows: pa.Table) -> pa.Table:
    """The rows that `peak` can choose, and the last, by which an out-of-memory error was survived or not."""
    peaks = rows["peak_bytes"]
    measures = [peaks, rows["gap_peak_bytes"], pc.if_else(rows["traced"], peaks, None), rows["step"]]
    return _first_highest(rows, "step", measures)


def _deciding_spans(rows: pa.Table) -> pa.Table:
    """The highest of some epochs or fits, and one that makes the CPU's peak inexact."""
    is_inexact = pc.and_not(pc.equal(rows["device"], "cpu"), rows["peak_exact"]).cast(pa.int8())
    return _first_highest(rows, "peak_step", [rows["peak_bytes"], is_inexact])


def _first_highest(rows: pa.Table, step: str, measures: list[pa.ChunkedArray]) -> pa.Table:
    """For each measure, the earliest row at which it is highest; in the order of their steps."""
    order = pc.sort_indices(rows[step])
    ordered = (measure.take(order) for measure in measures)
    found = sorted({pc.index(measure, pc.max(measure)).as_py() for measure in ordered} - {-1})
    return rows.take(order.take(pa.array(found, pa.int64())))
