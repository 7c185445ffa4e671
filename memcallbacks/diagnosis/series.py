"""One device's steps in one fit as plain arrays, and the traces that go with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memcallbacks.analysis.selection import highest
from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.holders import growths
from memcallbacks.store.notes import Growth, Note
from memcallbacks.store.run_data import RunData

_TEXT = ("device", "stage")
_NUMBERS = """
    step fit epoch global_step traced duration_s start_bytes allocated_bytes reserved_bytes peak_bytes
    peak_exact gap_peak_bytes peak_reserved_bytes rss_bytes alloc_retries device_total_bytes
""".split()  # noqa: SIM905
WARM_UP = 3  # the first steps make gradients, optimizer state and library workspaces
WINDOW = 8  # the fewest steps that show a level, or a pace
CLEARLY = 1.2  # times another level
_MOST_SHAPES = 4096


class StepColumns:
    """Some rows of a table. A column is a float array with NaN for unknown, so no comparison with it holds.

    Each is made when it is first asked for, since a detector needs few of them and a run may be long.
    """

    def __init__(self, table: pa.Table, rows: np.ndarray) -> None:
        self._table, self._rows = table, rows
        self._columns: dict[str, np.ndarray] = {}

    def __getitem__(self, column: str) -> np.ndarray:
        if column not in self._columns:
            values = self._table[column].cast(pa.float64(), safe=False)
            self._columns[column] = values.to_numpy()[self._rows]
        return self._columns[column]

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, chosen: np.ndarray | slice) -> "StepColumns":
        return StepColumns(self._table, self._rows[chosen])

    def knowing(self, column: str) -> "StepColumns":
        unknown = np.isnan(self[column])
        return self.where(~unknown) if unknown.any() else self

    def number(self, index: int | np.integer) -> int:
        return int(self["step"][index])


@dataclass
class StepSeries:
    """One device's steps in one fit, by stage. Every detector over time takes one."""

    run: RunData
    notes: list[Note]
    rank: int
    device: str
    fit: int
    stages: dict[str, StepColumns]
    has_process: bool  # every device's rows repeat the process's figures, so only the first device's are read

    @property
    def stage(self) -> str:
        return max(self.stages, key=lambda name: (name == "train", len(self.stages[name])))

    @cached_property
    def steady(self) -> StepColumns:
        """The main stage's steps after its warm-up, which lasts until the optimizer has stepped."""
        steps = self.stages[self.stage]
        stepped = steps["global_step"] > steps["global_step"][0]
        return steps.where(slice(max(WARM_UP, int(stepped.argmax()) + 1), None))

    @cached_property
    def growths(self) -> list[Growth]:
        return [growth for growth in growths(self.notes) if growth.fit == self.fit]

    @property
    def unbounded(self) -> list[Growth]:
        return [growth for growth in self.growths if growth.verdict != "bounded"]

    def of_all_stages(self, column: str) -> np.ndarray:
        return np.concatenate([steps[column] for steps in self.stages.values()])

    def finding(
        self, kind: str, severity: str, message: str, advice: str, size: float | None, **rest: Any
    ) -> Finding:
        rest = {"global_rank": self.rank, "device": self.device, **rest}
        size_bytes = None if size is None else round(size)
        return Finding(kind, severity, message, advice, size_bytes=size_bytes, **rest)

    def traced(self, steps: StepColumns) -> list[TracedStep]:
        """The traced ones among some of its steps, in order."""
        steps = steps.where(steps["traced"] == 1).knowing("peak_bytes")
        rows = np.nan_to_num([steps[name] for name in ("step", "start_bytes", "peak_bytes")]).astype(int).T
        return [TracedStep(self.run, self.rank, n, self.device, None, *sizes) for n, *sizes in rows.tolist()]

    def batch_shapes(self, steps: StepColumns) -> list[tuple[int, ...]]:
        """The known shapes of these steps' batches, in order. Of many steps, it is an even sample."""
        table = self.run.log("steps", self.rank, ["step", "batch_shape"])
        sample = steps["step"][:: len(steps) // _MOST_SHAPES + 1]
        _, rows, _ = np.intersect1d(table["step"].to_numpy(), sample, return_indices=True)
        return [tuple(shape) for shape in table["batch_shape"].take(rows).to_pylist() if shape]

    def place_of_peak(self, steps: StepColumns) -> tuple[str, str | None]:
        """A sentence on where the highest traced one of these steps peaked, and that source line."""
        step = highest(self.traced(steps))
        if step is None or (op := step.peak_op) is None:
            return "", None
        return f" Step {step.step} peaks in {op.op}{f' of {op.module}' if op.module else ''}.", op.source


def series_of(run: RunData, rank: int, notes: list[Note]) -> Iterator[StepSeries]:
    table = run.log("steps", rank, [*_NUMBERS, *_TEXT])
    table = table.filter(pc.is_valid(table["step"])) if table["step"].null_count else table
    keys = {"fit": 0, "device": "cpu", "stage": "train"}
    places = pa.table({name: table[name].fill_null(default) for name, default in keys.items()})
    places = places.append_column("row", pa.array(np.arange(len(table))))
    groups = places.group_by(list(keys), use_threads=False).aggregate([("row", "list"), ("row", "min")])
    groups = groups.sort_by("row_min")
    fits: dict[int, dict[str, dict[str, StepColumns]]] = {}
    for place, rows in zip(groups.select(list(keys)).to_pylist(), groups["row_list"], strict=True):
        stages = fits.setdefault(place["fit"], {}).setdefault(place["device"], {})
        stages[place["stage"]] = StepColumns(table, rows.values.to_numpy())
    for fit, devices in fits.items():
        for position, (device, stages) in enumerate(devices.items()):
            yield StepSeries(run, notes, rank, device, fit, stages, has_process=position == 0)
