"""The differences between two runs."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from memcallbacks.analysis.modules import modules
from memcallbacks.analysis.peak import highest_levels, peak
from memcallbacks.analysis.selection import highest, traced_steps
from memcallbacks.analysis.tensors import breakdown
from memcallbacks.events.model import CATEGORIES
from memcallbacks.store.run_data import NO_FILTER, Filter, RunData
from memcallbacks.units import KIB, format_bytes

_STEPS = ["step", "device", "stage", "traced", "duration_s", "allocated_bytes", "peak_bytes"]
_CURVES = ["peak_bytes", "allocated_bytes"]
_MODULE_SIZES = ["activation_bytes", "parameter_bytes", "gradient_bytes", "optimizer_bytes", "peak_bytes"]
_OP_SIZES = ["alloc_bytes", "workspace_bytes", "peak_bytes"]
_APART_SHARE, _APART_BYTES = 0.01, 4 * KIB


@dataclass(frozen=True, eq=False)
class Comparison:
    """How run `b` differs from run `a`. It prints as a short account.

    In each table `a_` and `b_` columns stand beside `delta_` ones, which are `b` minus `a`. A run is
    represented by the rank and device that have its peak, and by its highest traced step there.

    Attributes:
        peak: The peaks of allocated, reserved and RSS bytes.
        step_time: The median duration of each stage's steps.
        categories: Each category at the peak of the traced step.
        modules: Each module's sizes, the largest change in activations first.
        ops: Each op call by its label, the largest change in `alloc_bytes` first.
        steps: The two curves, for the steps that both runs have.
        diverges_at: The first of those steps whose peak or final level differs by more than 1%, or None.
    """

    peak: pd.DataFrame
    step_time: pd.DataFrame
    categories: pd.DataFrame
    modules: pd.DataFrame
    ops: pd.DataFrame
    steps: pd.DataFrame
    diverges_at: int | None

    def __str__(self) -> str:
        peaks, times, categories = (
            table.dropna().to_dict("records")
            for table in (self.peak, self.step_time, _by_change(self.categories))
        )
        lines = [_change(f"Peak {row['quantity'].replace('rss', 'RSS')}", row) for row in peaks]
        for row in times:
            before, after = (f"{row[name] * 1e3:.1f} ms" for name in ("a_s", "b_s"))
            lines.append(f"Step time ({row['stage']}): {before} -> {after} ({row['ratio']:.2f}x)")
        if changed := [_change(f"  {row['category']}", row) for row in categories if row["delta_bytes"]]:
            lines += ["At the peak:", *changed[:5]]
        if self.diverges_at is not None:
            lines.append(f"The curves part at step {self.diverges_at}.")
        elif compared := len(self.steps.dropna(subset="delta_peak_bytes")):
            lines.append(f"The curves stay within 1% over the {compared:,} steps that both runs have.")
        return "\n".join(lines) or "The two runs have no figures in common."

    __repr__ = __str__


def _change(title: str, row: dict[Any, Any]) -> str:
    before, after, delta = row["a_bytes"], row["b_bytes"], row["delta_bytes"]
    change = format_bytes(delta, signed=True) + (f", {delta / before:+.0%}" if before else "")
    return f"{title}: {format_bytes(before)} -> {format_bytes(after)} ({change})"


def compare(a: RunData, b: RunData) -> Comparison:
    first, second = _Side(a), _Side(b)
    steps = _beside(first.steps, second.steps, ["step"], _CURVES, how="inner")
    # Where one run has no trace its sizes are unknown; where both have one, a missing row means no bytes.
    absent = 0 if first.traced and second.traced else None
    return Comparison(
        peak=_beside(first.peaks(), second.peaks(), ["quantity"], ["bytes"], how="inner"),
        step_time=_step_time(first.steps, second.steps),
        categories=_beside(first.categories(), second.categories(), ["category"], ["bytes"], how="inner"),
        modules=_by_change(_beside(first.modules(), second.modules(), ["module"], _MODULE_SIZES, absent)),
        ops=_by_change(_beside(first.ops(), second.ops(), ["label", "op"], _OP_SIZES, absent)),
        steps=steps,
        diverges_at=_first_apart(steps),
    )


class _Side:
    """One run, on the rank and device that have its peak."""

    def __init__(self, run: RunData) -> None:
        self._peak = peak(run, NO_FILTER)
        where = Filter(self._peak.global_rank, self._peak.device)
        self.steps = run.frame("steps", where, _STEPS).drop_duplicates("step")
        self._highs = highest_levels(run, where).max()
        self.traced = highest(traced_steps(run, where))

    def peaks(self) -> pd.DataFrame:
        reserved = None if self._peak.device == "cpu" else self._highs["peak_reserved_bytes"]
        sizes = pd.array([self._peak.peak_bytes, reserved, self._highs["rss_peak_bytes"]], dtype="Int64")
        return pd.DataFrame({"quantity": ["allocated", "reserved", "rss"], "bytes": sizes})

    def categories(self) -> pd.DataFrame:
        if self.traced is None:
            return pd.DataFrame({"category": CATEGORIES, "bytes": None})
        return breakdown(self.traced).rename(columns={"size_bytes": "bytes"})

    def modules(self) -> pd.DataFrame:
        return modules([self.traced]) if self.traced else pd.DataFrame(columns=["module", *_MODULE_SIZES])

    def ops(self) -> pd.DataFrame:
        return self.traced.ops if self.traced else pd.DataFrame(columns=["label", "op", *_OP_SIZES])


def _beside(
    a: pd.DataFrame,
    b: pd.DataFrame,
    keys: list[str],
    sizes: list[str],
    absent: int | None = None,
    how: Literal["inner", "outer"] = "outer",
) -> pd.DataFrame:
    a, b = (  # pandas cannot merge on empty columns of Arrow's
        table[keys].astype(object).join(table[sizes].astype("Int64").add_prefix(prefix))
        for table, prefix in ((a, "a_"), (b, "b_"))
    )
    both = a.merge(b, on=keys, how=how, indicator=True)
    table = both[keys].infer_objects()
    for size in sizes:
        for name, other_side in ((f"a_{size}", "right_only"), (f"b_{size}", "left_only")):
            table[name] = both[name]
            if absent is not None and size != "peak_bytes":  # the level during an op that never ran is not 0
                table[name] = both[name].mask(both["_merge"] == other_side, absent)
        table[f"delta_{size}"] = table[f"b_{size}"] - table[f"a_{size}"]
    return table


def _by_change(table: pd.DataFrame) -> pd.DataFrame:
    column = next(name for name in table.columns if name.startswith("delta_"))
    return table.sort_values(column, key=abs, ascending=False, kind="stable", ignore_index=True)


def _step_time(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """Each stage's median step time. Traced steps are slower, so they count only if there are no others."""
    rows = []
    for stage in [stage for stage in a["stage"].dropna().unique() if (b["stage"] == stage).any()]:
        row = {"stage": stage, "a_s": np.nan, "b_s": np.nan, "traced": None}
        for was_traced in (True, False):
            times = [
                steps["duration_s"][(steps["stage"] == stage) & (steps["traced"].fillna(False) == was_traced)]
                for steps in (a, b)
            ]
            if all(each.count() for each in times):
                row |= {"a_s": times[0].median(), "b_s": times[1].median(), "traced": was_traced}
        rows.append(row)
    table = pd.DataFrame(rows, columns=["stage", "a_s", "b_s", "traced"])
    table = table.astype({"a_s": float, "b_s": float, "traced": "boolean"})
    return table.assign(delta_s=table["b_s"] - table["a_s"], ratio=table["b_s"] / table["a_s"])


def _first_apart(steps: pd.DataFrame) -> int | None:
    apart = pd.Series(False, index=steps.index)
    for curve in _CURVES:
        change = steps[f"delta_{curve}"].abs()
        apart |= ((change > _APART_SHARE * steps[f"a_{curve}"]) & (change > _APART_BYTES)).fillna(False)
    return int(steps["step"][apart].min()) if apart.any() else None
