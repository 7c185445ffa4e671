"""The op tables: every call in order, and the largest."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from memcallbacks.analysis.selection import joined
from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.errors import UsageError
from memcallbacks.events.model import CATEGORIES
from memcallbacks.options import is_index

_DEVICE_STEP = ["global_rank", "step", "device"]
_INTERNAL = ["moment", "peak_moment", "forward_op", "has_unused_node"]


def ops(steps: Sequence[TracedStep], *, categories: bool = False) -> pd.DataFrame:
    table = joined("ops", steps)
    if categories:
        table = _with_category_levels(table, joined("storages", steps))
    return table.drop(columns=_INTERNAL)


def category_levels(storages: pd.DataFrame, moments: int) -> np.ndarray:
    """One device's bytes in each of `CATEGORIES` (columns) at each moment of a step (rows)."""
    changes = np.zeros((moments + 1, len(CATEGORIES)), dtype=np.int64)
    column = pd.Categorical(storages["category"], categories=CATEGORIES).codes
    sizes = storages["size_bytes"].to_numpy(np.int64)
    for name, sign in (("born_moment", 1), ("freed_moment", -1)):
        row = storages[name].fillna(moments).clip(upper=moments).to_numpy(np.int64)
        np.add.at(changes, (row, column), sign * sizes)
    return np.cumsum(changes, axis=0)[:-1]


def _with_category_levels(table: pd.DataFrame, storages: pd.DataFrame) -> pd.DataFrame:
    levels = np.zeros((len(table), len(CATEGORIES)), dtype=np.int64)
    storages_of = storages.groupby(_DEVICE_STEP).indices
    for key, rows in table.groupby(_DEVICE_STEP).indices.items():
        moments = table["moment"].iloc[rows].to_numpy(np.int64)
        levels[rows] = category_levels(storages.iloc[storages_of.get(key, [])], moments.max() + 1)[moments]
    # `other` comes last, and takes whatever has no row of its own.
    allocated = table["allocated_bytes"]
    levels[:, -1] = np.maximum(allocated.to_numpy(np.int64, na_value=0) - levels[:, :-1].sum(axis=1), 0)
    names = [f"live_{category}_bytes" for category in CATEGORIES]
    return table.join(pd.DataFrame(levels, columns=names, dtype="Int64")[allocated.notna()])


def top_ops(
    steps: Sequence[TracedStep], n: int, by: str | None = None, category: str | None = None
) -> pd.DataFrame:
    if not is_index(n):
        raise UsageError(f"n={n!r} is not valid. Pass the number of rows that you want.")
    if category is not None and category not in CATEGORIES:
        raise UsageError(f"category={category!r} is not one of {', '.join(CATEGORIES)}.")
    table = ops(steps)
    if category is not None:
        table = _of_category(table, joined("storages", steps), category)
    by = by or ("workspace_bytes" if category == "workspace" else "alloc_bytes")
    measures = [name for name in table.columns if name.endswith(("_bytes", "duration_s"))]
    if by not in measures:
        raise UsageError(f"by={by!r} is not a column to rank by. Choose from {', '.join(measures)}.")
    ranked = table.sort_values(by, ascending=False, kind="stable").drop_duplicates(["device", "label"])
    return ranked.head(n).reset_index(drop=True)


def _of_category(table: pd.DataFrame, storages: pd.DataFrame, category: str) -> pd.DataFrame:
    """The ops that make storages of one category, with only those in their `alloc_bytes`."""
    if category == "workspace":
        return table[table["workspace_bytes"] > 0]
    made = storages[storages["category"] == category].rename(columns={"born_op": "op_index"})
    sizes = made.groupby([*_DEVICE_STEP, "op_index"])["size_bytes"].sum().reset_index()
    table = table.merge(sizes, on=[*_DEVICE_STEP, "op_index"])
    return table.assign(alloc_bytes=table["size_bytes"]).drop(columns="size_bytes")
