"""Ranks side by side: one above the rest, and the few whose steps are worth reading."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa

from memcallbacks.diagnosis.finding import Finding
from memcallbacks.store.run_data import RunData, to_frame
from memcallbacks.units import MIB, format_bytes

_COLUMNS = ["global_rank", "device", "peak_bytes", "allocated_bytes", "reserved_bytes", "rss_bytes"]
_ALL_ARE_READ = 8


def rank_levels(run: RunData) -> pd.DataFrame:
    """Each rank's highest levels per device, from its epochs, which are quick to read, or its steps."""
    tables = []
    for rank in run.ranks():
        table = run.log("epochs", rank, _COLUMNS)
        tables.append(table if len(table) else run.log("steps", rank, _COLUMNS))
    return to_frame(pa.concat_tables(tables)).groupby(["global_rank", "device"], as_index=False).max()


def worth_reading(ranks: list[int], levels: pd.DataFrame | None) -> list[int]:
    """Of many ranks, the first and those that are highest in some way."""
    if len(ranks) <= _ALL_ARE_READ or levels is None:
        return ranks
    known = (levels.dropna(subset=column) for column in _COLUMNS[2:])
    highest = (table.nlargest(2, column) for table, column in zip(known, _COLUMNS[2:], strict=True))
    return sorted({ranks[0], *(int(rank) for table in highest for rank in table["global_rank"])} & set(ranks))


def imbalance(levels: pd.DataFrame) -> Iterator[Finding]:
    peaks = levels.dropna(subset="peak_bytes").sort_values("peak_bytes", ascending=False, kind="stable")
    for _, alike in peaks.groupby(peaks["device"] == "cpu"):
        alike = alike.drop_duplicates("global_rank")
        if len(alike) < 2:
            continue
        top, usual = alike.iloc[0], float(alike["peak_bytes"].iloc[1:].median())
        if top["peak_bytes"] > max(1.2 * usual, usual + MIB):
            yield Finding(
                "rank_imbalance",
                "warning",
                f"Rank {top['global_rank']} peaks at {format_bytes(top['peak_bytes'])}, against "
                f"{format_bytes(usual)} for the median of the other ranks.",
                "Look for work that only this rank does (logging, gathering, an averaged model), or for "
                f"larger batches: compare `breakdown(global_rank={top['global_rank']})` with another's.",
                size_bytes=round(top["peak_bytes"] - usual),
                global_rank=int(top["global_rank"]),
                device=top["device"],
            )
