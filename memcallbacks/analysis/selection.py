"""Picks the traced step that a question is about."""

from typing import NamedTuple

import pandas as pd

from memcallbacks.errors import UsageError
from memcallbacks.options import is_index
from memcallbacks.store.run_data import ANYWHERE, Records, Where, empty, listing

_COLUMNS = (
    "step",
    "global_rank",
    "device",
    "epoch",
    "traced",
    "start_bytes",
    "allocated_bytes",
    "peak_bytes",
)


class Selected(NamedTuple):
    """One device in one rank's traced step."""

    global_rank: int
    step: int
    device: str
    start_bytes: int
    end_bytes: int


def traced(records: Records, where: Where, step: int | None = None, epoch: int | None = None) -> pd.DataFrame:
    """The rows of the traced steps that fit. If `step` or `epoch` has none, it raises with what there is."""
    steps = records.frame("steps", where, _COLUMNS, keep=lambda table: table.filter(table["traced"]))
    steps = steps[steps["peak_bytes"].notna()]
    chosen = steps
    for column, wanted in (("step", step), ("epoch", epoch)):
        if wanted is None:
            continue
        if not is_index(wanted):
            raise UsageError(f"{column}={wanted!r} is not valid. Pass a whole number from 0.")
        chosen = chosen[chosen[column] == wanted]
        if chosen.empty:
            have = listing(sorted(steps[column].dropna().unique()))
            fix = f"trace=[{wanted}] or trace='all'" if column == "step" else "trace='all'"
            raise UsageError(
                f"{column.capitalize()} {wanted} was not traced. Traced {column}s: {have}. Track with {fix}."
            )
    return chosen


def select(records: Records, where: Where = ANYWHERE, step: int | None = None) -> Selected:
    """Of the traced steps that fit, the first with the highest peak."""
    steps = traced(records, where, step)
    if steps.empty:
        raise UsageError("No step of this run was traced. Track with trace='auto', 'all', or step numbers.")
    row = steps.sort_values(["peak_bytes", "step"], ascending=[False, True], kind="stable").iloc[0]
    start, end = (0 if pd.isna(level) else int(level) for level in (row.start_bytes, row.allocated_bytes))
    return Selected(int(row.global_rank), int(row.step), row.device, start, end)


def table_of(records: Records, name: str, selected: Selected) -> pd.DataFrame:
    """The "ops" or "storages" of the selected device and step."""
    table = records.trace(name, selected.global_rank, selected.step)
    return records.joined([table], Where(selected.global_rank, selected.device))


def tables_of(records: Records, name: str, steps: pd.DataFrame, where: Where) -> pd.DataFrame:
    """The same for some rows of `traced`, with all their devices that `where` allows."""
    keys = steps[["global_rank", "step"]].drop_duplicates().itertuples(index=False)
    return records.joined(
        [empty(name), *(records.trace(name, int(rank), int(step)) for rank, step in keys)], where
    )
