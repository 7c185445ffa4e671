"""One traced step of one device, as every report shows it."""

from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memcallbacks.analysis.modules import modules
from memcallbacks.analysis.ops import ops, top_ops
from memcallbacks.analysis.peak import Peak, peak
from memcallbacks.analysis.selection import select, traced
from memcallbacks.analysis.tensors import breakdown, tensors
from memcallbacks.store.run_data import ANYWHERE, MemoryRecords, Records, Where
from memcallbacks.store.schema import TRACES


class Detail:
    """Reads the step's trace once, so that its tables cost the same however long the run is."""

    def __init__(self, records: Records, row: pd.DataFrame) -> None:
        """`row` is one row of `selection.traced`. A trace has every event, so its peak is exact."""
        self.global_rank, self.step = int(row["global_rank"].iloc[0]), int(row["step"].iloc[0])
        self.device: str = row["device"].iloc[0]
        self.quantity = "Requested" if sizes_are_requested(records) else "Memory"
        self._where = Where(self.global_rank, self.device)
        self._records = MemoryRecords(
            records.manifest,
            rank=self.global_rank,
            logs={"steps": pa.Table.from_pandas(row.assign(peak_exact=True), nthreads=1)},
            traces={self.step: {name: records.trace(name, self.global_rank, self.step) for name in TRACES}},
        )
        self._selected = select(self._records, self._where)
        self.start_bytes = self._selected.start_bytes

    @classmethod
    def highest(cls, records: Records, where: Where = ANYWHERE, step: int | None = None) -> "Detail | None":
        """The traced step with the highest peak, or None if none was traced."""
        steps = by_height(traced(records, where, step))
        return None if steps.empty else cls(records, steps.head(1))

    @cached_property
    def ops(self) -> pd.DataFrame:
        """With `spike_bytes`: the op's peak if it is above the level before, else the level after."""
        table = ops(self._records, self._where, categories=True)
        after = table["allocated_bytes"]
        inside = table["peak_bytes"] > after.shift(fill_value=self.start_bytes)
        return table.assign(spike_bytes=table["peak_bytes"].where(inside, after))

    @cached_property
    def peak(self) -> Peak:
        return peak(self._records, self._where)

    @cached_property
    def tensors(self) -> pd.DataFrame:
        return tensors(self._records, self._selected)

    @cached_property
    def breakdown(self) -> pd.DataFrame:
        """The categories that hold anything at the peak, largest first."""
        table = breakdown(self._records, self._selected)
        return table[table["size_bytes"] > 0].sort_values("size_bytes", ascending=False, kind="stable")

    @cached_property
    def modules(self) -> pd.DataFrame:
        """Empty if the trace knows of no model, whose sizes would read as 0 when they are unknown."""
        table = modules(self._records, self._where)
        return table if len(table) > 1 or table["parameter_bytes"].any() else table.head(0)

    def top_ops(self, n: int) -> pd.DataFrame:
        return top_ops(self._records, self._where, n, None, None, self.step, None)


def sizes_are_requested(records: Records) -> bool:
    """A snapshot's history has the sizes that were asked for, before the allocator rounded them up."""
    return bool(records.manifest.get("sizes") == "requested")


def by_height(steps: pd.DataFrame) -> pd.DataFrame:
    return steps.sort_values(["peak_bytes", "step"], ascending=[False, True], kind="stable")


def stretches(values: Any) -> list[tuple[Any, int, int]]:
    """Each run of equal values, with its first position and the one after its last."""
    found, start = [], 0
    for value, run in groupby(values):
        end = start + sum(1 for _ in run)
        found.append((value, start, end))
        start = end
    return found


def floats(column: pd.Series) -> np.ndarray:
    """With NaN for unknown, which plots leave as a gap."""
    return column.to_numpy(dtype=float, na_value=np.nan)


def thinned(most: int, *series: np.ndarray) -> np.ndarray:
    """At most `most` positions: both ends, and each series' highest and lowest in every stretch."""
    length = len(series[0])
    if length <= most:
        return np.arange(length)
    width = -(-length // max((most - 2) // (2 * len(series)), 1))
    starts = np.arange(0, length, width)
    kept = [np.array([0, length - 1])]
    for values in series:
        rows = np.pad(values.astype(float), (0, -length % width), constant_values=np.nan).reshape(-1, width)
        kept.append(starts + np.nan_to_num(rows, nan=-np.inf).argmax(axis=1))
        kept.append(starts + np.nan_to_num(rows, nan=np.inf).argmin(axis=1))
    return np.unique(np.concatenate(kept))
