"""The run's true peak, and where it happened."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from memcallbacks.analysis.selection import Selected, table_of
from memcallbacks.store.run_data import Records, Where
from memcallbacks.units import format_bytes, short_source

_COLUMNS = ("step", "global_rank", "device", "stage", "traced", "peak_bytes", "peak_exact", "gap_peak_bytes")


@dataclass(frozen=True)
class Peak:
    """The highest level of allocated bytes. It prints as one sentence.

    `phase`, `module`, `op` and `source` are None if the step was not traced; `highest_traced` then is the
    peak of the highest step that was. With `between_steps`, `step` is the nearest one.
    """

    peak_bytes: int | None = None
    global_rank: int | None = None
    device: str | None = None
    step: int | None = None
    phase: str | None = None
    module: str | None = None
    op: str | None = None
    source: str | None = None
    stage: str | None = None
    exact: bool = True
    traced: bool = False
    between_steps: bool = False
    highest_traced: "Peak | None" = None
    rank_count: int = 1

    def __str__(self) -> str:
        if self.peak_bytes is None:
            return "The peak is unknown: no step has a measured level of tensor memory."
        size = ("" if self.exact else "at least ") + format_bytes(self.peak_bytes)
        rank = f" of rank {self.global_rank}" if self.rank_count > 1 or self.global_rank else ""
        when = "between steps, next to step" if self.between_steps else "in step"
        stage = f" ({self.stage})" if self.stage else ""
        sentence = f"Peak: {size} on {self.device}{rank} {when} {self.step}{stage}"
        if self.traced:
            return f"{sentence}{self._place()}."
        sentence += "" if self.between_steps else ", which was not traced"
        if other := self.highest_traced:
            size = format_bytes(other.peak_bytes)
            return f"{sentence}; the highest traced step, {other.step}, reached {size}{other._place()}."
        return f"{sentence}."

    __repr__ = __str__

    def _place(self) -> str:
        if self.op is None:
            return ", at its start"
        phase = "outside forward and backward" if self.phase == "other" else f"during {self.phase}"
        module = f" of {self.module}" if self.module else ""
        return f", {phase}, in {self.op}{module}" + (
            f" at {short_source(self.source)}" if self.source else ""
        )


def peak(records: Records, where: Where) -> Peak:
    steps = records.frame("steps", where, _COLUMNS, keep=_contenders)
    rank_count = len(records.ranks())
    in_step = _highest(steps, "peak_bytes")
    in_traced = _highest(steps[steps["traced"].fillna(False)], "peak_bytes")
    highest_traced = None if in_traced is None else _located(records, _peak_of(in_traced, rank_count))

    found = [] if in_step is None else [_peak_of(in_step, rank_count)]
    gaps = steps.assign(peak_bytes=steps["gap_peak_bytes"])
    ends = records.frame("epochs", where).rename(columns={"peak_step": "step"})
    for row in (_highest(gaps, "peak_bytes"), _highest(ends, "peak_bytes")):
        if row is not None:
            found.append(replace(_peak_of(row, rank_count), between_steps=True))
    if not found:
        return Peak()
    best = max(found, key=lambda each: each.peak_bytes or 0)
    if highest_traced and highest_traced.peak_bytes == best.peak_bytes:
        return highest_traced
    return replace(best, highest_traced=highest_traced)


def _contenders(steps: pa.Table) -> pa.Table:
    """The few of one rank's rows that `peak` can choose."""
    traced = steps.filter(steps["traced"])
    searches = [(steps, "peak_bytes"), (steps, "gap_peak_bytes"), (traced, "peak_bytes")]
    firsts = [(table, pc.index(table[name], pc.max(table[name])).as_py()) for table, name in searches]
    return pa.concat_tables(
        [steps.schema.empty_table(), *(table.take([at]) for table, at in firsts if at >= 0)]
    )


def _highest(table: pd.DataFrame, column: str) -> "pd.Series[Any] | None":
    """The earliest row that has the highest value."""
    top = table[(table[column] == table[column].max()).fillna(False)]
    return None if top.empty else top.sort_values("step", kind="stable").iloc[0]


def _peak_of(row: "pd.Series[Any]", rank_count: int) -> Peak:
    return Peak(
        int(row["peak_bytes"]),
        int(row["global_rank"]),
        row["device"],
        None if pd.isna(row["step"]) else int(row["step"]),
        stage=known(row["stage"]),
        exact=bool(known(row["peak_exact"])),
        rank_count=rank_count,
    )


def _located(records: Records, peak: Peak) -> Peak:
    ops = table_of(records, "ops", Selected(peak.global_rank or 0, peak.step or 0, peak.device or "", 0, 0))
    row = None if ops.empty else ops.loc[ops["peak_bytes"].idxmax()]
    if row is None or row["peak_moment"] == 0:
        return replace(peak, traced=True)
    return replace(
        peak, traced=True, **{name: known(row[name]) for name in ("phase", "module", "op", "source")}
    )


def known(value: Any) -> Any:
    """A table's cell, with None for pandas' kinds of null."""
    return None if pd.isna(value) else value
