"""A run in the Trace Event Format, which Perfetto and chrome://tracing open. Each rank is one process."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from memcallbacks.analysis.selection import traced_steps
from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.events.model import CATEGORIES
from memcallbacks.reports.curves import floats, stretches, thinned
from memcallbacks.reports.formatting import plain_rows
from memcallbacks.reports.step_tables import op_levels
from memcallbacks.store.run_data import Filter, RunData

Event = dict[str, Any]

_MOST_STEPS = 20_000  # of a device's untraced steps
_LEVELS = ("allocated", "active", "reserved")
_OF_STEP = ("step", "device", "stage", "epoch", "traced", "time_s", "duration_s", "start_bytes", "peak_bytes")
_OF_OP = ("step", "op_index", "phase", "module", "source", "alloc_bytes", "freed_bytes", "workspace_bytes")


def write_trace(run: RunData, ranks: Iterable[int], path: Path) -> None:
    firsts = [run.log("steps", rank, ["time_s"])["time_s"][:1].to_pylist() for rank in run.ranks()]
    origin = min((time for first in firsts for time in first if time is not None), default=0)
    with path.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        comma = ""
        for rank in ranks:
            for event in _Process(run, rank, origin).events():
                file.write(f"{comma}\n{json.dumps({**event, 'pid': rank + 1}, separators=(',', ':'))}")
                comma = ","
        file.write("\n]}\n")


class _Process:
    """The events of one rank. Times are whole nanoseconds from the run's start."""

    def __init__(self, run: RunData, rank: int, origin: float) -> None:
        self._run, self._rank, self._origin = run, rank, origin
        self._tracks: dict[str, int] = {}

    def events(self) -> Iterator[Event]:
        yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {self._rank}"}}
        columns = [*_OF_STEP, *(f"{level}_bytes" for level in (*_LEVELS, "rss"))]
        steps = self._timed(self._run.frame("steps", Filter(self._rank), columns))
        yield from self._steps(steps)
        regions = self._timed(self._run.frame("regions", Filter(self._rank)))
        for row in plain_rows(regions.drop_duplicates(["start", "region", "depth"])):
            yield self._slice("regions", row["region"], row["start"], row["end"], step=row["step"])
        starts = steps[steps["traced"].fillna(False)].set_index(["step", "device"])["start"]
        for step in traced_steps(self._run, Filter(self._rank)):
            yield from self._traced(step, int(starts[step.step, step.device]))
        for name, track in self._tracks.items():
            yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
            yield {"ph": "M", "name": "thread_sort_index", "tid": track, "args": {"sort_index": track}}

    def _timed(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table with `start` and `end`. Steps with no time of their own are laid end to end."""
        duration = table["duration_s"].fillna(0)
        start = (table["time_s"] - self._origin).fillna(duration.groupby(table["device"]).cumsum() - duration)
        return table.assign(start=_nanoseconds(start), end=_nanoseconds(start + duration))

    def _steps(self, steps: pd.DataFrame) -> Iterator[Event]:
        seen = set()
        for device, rows in steps.groupby("device"):
            series = [floats(rows[name]) for name in ("peak_bytes", "rss_bytes", "duration_s")]
            is_traced = rows["traced"].fillna(False).to_numpy(bool)
            kept = np.union1d(thinned(_MOST_STEPS, *series), is_traced.nonzero()[0])
            for row in plain_rows(rows.iloc[kept]):
                start, end = row["start"], row["end"]
                if row["step"] not in seen:
                    seen.add(row["step"])
                    name = f"{row['stage'] or ''} step {row['step']}".strip()
                    yield self._slice("steps", name, start, end, epoch=row["epoch"], traced=row["traced"])
                    yield from _counter("process", end, rss=row["rss_bytes"])
                yield from _counter(f"{device} step", start, peak=row["peak_bytes"])
                if not row["traced"]:
                    yield from _levels(str(device), start, {"allocated_bytes": row["start_bytes"]})
                    yield from _levels(str(device), end, row)

    def _traced(self, step: TracedStep, start: int) -> Iterator[Event]:
        ops, device = op_levels(step), step.device
        yield from _levels(device, start, {"allocated_bytes": step.start_bytes})
        # Slices of a track must nest, but two threads' ops can overlap: each ends by the next one's start.
        starts = np.maximum.accumulate(start + _nanoseconds(ops["start_s"]))
        untimed = np.append(np.diff(starts), 0)  # such an op lasts until the next
        ends = starts + np.where(ops["duration_s"].isna(), untimed, _nanoseconds(ops["duration_s"]))
        ends[:-1] = np.minimum(ends[:-1], starts[1:])
        starts, ends = starts.tolist(), ends.tolist()

        for phase, first, after in stretches(ops["phase"]):
            yield self._slice(f"{device} phases", phase, starts[first], ends[after - 1])
        paths: list[list[str]] = [name.split(".") if name else [] for name in ops["module"].fillna("")]
        passes = ops["phase"].tolist()
        for depth in count(1):
            names = [".".join(path[:depth]) if len(path) >= depth else None for path in paths]
            if not any(names):
                break
            for (name, _), first, after in stretches(zip(names, passes, strict=True)):
                if name:
                    yield self._slice(f"{device} modules", name, starts[first], ends[after - 1])

        live: dict[str, int] = {}
        used = [name for name in CATEGORIES if ops[f"live_{name}_bytes"].any()]
        for row, begin, end in zip(plain_rows(ops), starts, ends, strict=True):
            facts = {name: row[name] for name in (*_OF_OP, "peak_bytes")}
            yield self._slice(f"{device} ops", row["op"], begin, end, **facts)
            if row["spike_bytes"] > row["allocated_bytes"]:  # its moment within the op is not stored
                yield from _levels(device, (begin + end) // 2, {"allocated_bytes": row["spike_bytes"]})
            yield from _levels(device, end, row)
            if live != (live := {name: row[f"live_{name}_bytes"] for name in used}):
                yield from _counter(f"{device} by category", end, **live)

    def _slice(self, track: str, name: str, start: int, end: int, **facts: Any) -> Event:
        return {
            "ph": "X",
            "cat": track.rpartition(" ")[2],
            "name": name,
            "tid": self._tracks.setdefault(track, len(self._tracks) + 1),
            "ts": start / 1000,
            "dur": (end - start) / 1000,
            "args": {key: value for key, value in facts.items() if value is not None},
        }


def _levels(device: str, time: int, row: dict[str, Any]) -> Iterator[Event]:
    """A counter for each level, since viewers stack the series of one counter."""
    for level in _LEVELS[:1] if device == "cpu" else _LEVELS:
        yield from _counter(f"{device} {level}", time, bytes=row.get(f"{level}_bytes"))


def _counter(name: str, time: int, **values: int | None) -> Iterator[Event]:
    if known := {key: value for key, value in values.items() if value is not None}:
        yield {"ph": "C", "name": f"memory {name}", "ts": time / 1000, "args": known}


def _nanoseconds(seconds: pd.Series) -> np.ndarray:
    return np.rint(np.nan_to_num(floats(seconds)) * 1e9).astype(np.int64)
