"""A traced step's memory by the accelerator stream that it was allocated on."""

from typing import Any

import pandas as pd

from memcallbacks.analysis.selection import select, table_of
from memcallbacks.analysis.tensors import alive_at, moment_of
from memcallbacks.store.run_data import Records, Where


def streams(records: Records, where: Where, step: int | None = None, at: int | str = "peak") -> pd.DataFrame:
    """One row per stream, largest first. A null stream has the rest, so that the sizes sum to the level."""
    selected = select(records, where, step)
    moment, level = moment_of(table_of(records, "ops", selected), selected, at)
    sizes = alive_at(table_of(records, "storages", selected), moment).groupby("stream")["size_bytes"].sum()
    rows: list[tuple[Any, int]] = list(sizes.sort_values(ascending=False, kind="stable").items())
    if (rest := level - int(sizes.sum())) > 0:
        rows.append((None, rest))
    return pd.DataFrame(
        {
            "stream": pd.array([stream for stream, _ in rows], dtype="Int64"),
            "size_bytes": pd.array([size for _, size in rows], dtype="Int64"),
            "step": pd.array([selected.step] * len(rows), dtype="Int64"),
            "global_rank": pd.array([selected.global_rank] * len(rows), dtype="Int64"),
            "device": selected.device,
        }
    )
