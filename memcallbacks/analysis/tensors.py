"""What is alive at one moment of a traced step."""

import pandas as pd

from memcallbacks.analysis.selection import Selected, table_of
from memcallbacks.errors import UsageError
from memcallbacks.events.model import CATEGORIES
from memcallbacks.options import is_index
from memcallbacks.store.run_data import Records, to_frame
from memcallbacks.store.schema import log_table

_INTERNAL = ["epoch", "born_moment", "freed_moment"]


def tensors(records: Records, selected: Selected, at: int | str = "peak") -> pd.DataFrame:
    moment, level = moment_of(table_of(records, "ops", selected), selected, at)
    alive = alive_at(table_of(records, "storages", selected), moment)
    known = alive[(alive["category"] != "other") | alive["tensor"].notna()]
    known = known.sort_values("size_bytes", ascending=False, kind="stable")
    rest = {"step": selected.step, "global_rank": selected.global_rank, "device": selected.device}
    rest |= {"category": "other", "size_bytes": level - int(known["size_bytes"].sum())}
    if rest["size_bytes"] > 0:  # type: ignore[operator]
        other = to_frame(log_table("storages", [rest]))
        known = pd.concat([known, other]) if len(known) else other
    return known.drop(columns=_INTERNAL).reset_index(drop=True)


def breakdown(records: Records, selected: Selected, at: int | str = "peak") -> pd.DataFrame:
    sizes = tensors(records, selected, at).groupby("category")["size_bytes"].sum()
    table = sizes.reindex(CATEGORIES, fill_value=0).astype("Int64").rename_axis("category").reset_index()
    table["share"] = table["size_bytes"].astype(float) / (sizes.sum() or float("nan"))
    table = table.assign(step=selected.step, global_rank=selected.global_rank, device=selected.device)
    return table.astype({"step": "Int64", "global_rank": "Int64"})


def alive_at(storages: pd.DataFrame, moment: int) -> pd.DataFrame:
    return storages[(storages["born_moment"] <= moment) & (storages["freed_moment"] > moment).fillna(True)]


def moment_of(ops: pd.DataFrame, selected: Selected, at: int | str) -> tuple[int, int]:
    """The moment that `at` names, and the level then."""
    if is_index(at):
        if ops.empty or at > ops["op_index"].max():
            last = "no ops" if ops.empty else f"op indices up to {ops['op_index'].max()}"
            raise UsageError(
                f"at={at} is past the end: step {selected.step} has {last} on {selected.device}."
            )
        ops = ops[ops["op_index"] <= at]
    elif not isinstance(at, str) or at not in ("peak", "start", "end"):
        raise UsageError(f"at={at!r} is not valid. Pass 'peak', 'start', 'end' or an op_index from ops().")
    if at == "start" or ops.empty:
        return 0, selected.start_bytes
    if at == "peak":
        row = ops.loc[ops["peak_bytes"].idxmax()]
        return int(row["peak_moment"]), int(row["peak_bytes"])
    return int(ops["moment"].iloc[-1]), int(ops["allocated_bytes"].iloc[-1])
