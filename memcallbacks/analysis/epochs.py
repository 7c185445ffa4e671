"""The table of epochs: those that were stored, and those that only their steps tell of so far."""

import pandas as pd

from memcallbacks.store.run_data import Filter, RunData, empty, to_frame
from memcallbacks.store.schema import PEAK_SITE, SCHEMAS

_KEYS = ["fit", "epoch", "stage", "global_rank", "device"]
_STAGE_ORDER = {stage: n for n, stage in enumerate(("sanity", "train", "val", "test", "predict"))}
_OF_GAP = [name for name in SCHEMAS["steps"].names if name.startswith("gap_")]
_FROM_STEPS = ["step", *_OF_GAP, *set(SCHEMAS["steps"].names) & set(SCHEMAS["epochs"].names)]


def epochs(run: RunData, where: Filter) -> pd.DataFrame:
    blank = to_frame(empty("epochs"))
    parts = run.frame("epochs", where)
    open_ranks = (Filter(rank, where.device) for rank in run.ranks_in(where) if _is_open(run, rank))
    if unfinished := [steps for rank in open_ranks if len(steps := _unfinished(run, rank, parts))]:
        steps = pd.concat(unfinished).reindex(columns=blank.columns).astype(blank.dtypes)
        parts = pd.concat([parts, steps], ignore_index=True) if len(parts) else steps.reset_index(drop=True)
    return _merged(parts).astype(blank.dtypes) if len(parts) else blank


def _is_open(run: RunData, rank: int) -> bool:
    """Whether a rank has more steps than its stored epochs account for."""
    counts = run.log("epochs", rank, ["step_count"])["step_count"].to_pylist()
    return len(run.log("steps", rank, ["step"])) > sum(filter(None, counts))


def _unfinished(run: RunData, where: Filter, stored: pd.DataFrame) -> pd.DataFrame:
    """Each step that no stored epoch covers, as an epoch of one step."""
    steps = run.frame("steps", Filter(where.global_rank), _FROM_STEPS)
    covered = stored.groupby(_KEYS, dropna=False)["step_count"].sum().rename("covered").reset_index()
    steps = steps.merge(covered, on=_KEYS, how="left")
    steps = steps[steps.groupby(_KEYS, dropna=False).cumcount() >= steps["covered"].fillna(0)]
    if where.device is not None:
        steps = steps[steps["device"] == where.device_name]
    gap_is_higher = (steps["gap_peak_bytes"] > steps["peak_bytes"]).fillna(False)
    for column in ("peak_bytes", *PEAK_SITE):
        steps = steps.assign(**{column: steps[column].mask(gap_is_higher, steps.get(f"gap_{column}"))})
    return steps.assign(step_count=1, peak_step=steps["step"].where(steps["peak_bytes"].notna()))


def _merged(parts: pd.DataFrame) -> pd.DataFrame:
    """One row from the parts of an epoch: validation may run several times in it."""
    groups = parts.groupby(_KEYS, sort=False, dropna=False)
    group = groups.ngroup()
    merged = parts.set_index(group)[~group.duplicated(keep="last").to_numpy()].sort_index()
    first = parts.set_index(group)[~group.duplicated().to_numpy()]
    by_group = parts.groupby(group)
    for column in parts.columns:
        if column.startswith("start_"):
            merged[column] = first[column]
        elif "peak" in column and column.endswith("_bytes"):
            merged[column] = by_group[column].max()
    for column in ("step_count", "duration_s", "heap_used_bytes"):
        merged[column] = by_group[column].sum(min_count=1)
    merged["peak_exact"] = by_group["peak_exact"].all()
    highest = parts.assign(group=group).sort_values("peak_bytes", ascending=False, kind="stable")
    of_peak = ["peak_step", *PEAK_SITE]
    merged[of_peak] = highest.drop_duplicates("group").set_index("group")[of_peak]
    merged["delta_bytes"] = merged["allocated_bytes"] - merged["start_bytes"]
    return merged.sort_values(_KEYS, key=_sort_key, ignore_index=True)


def _sort_key(column: pd.Series) -> pd.Series:
    return column.map(_STAGE_ORDER) if column.name == "stage" else column
