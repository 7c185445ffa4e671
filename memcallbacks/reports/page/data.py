"""What the page's script draws. Every part has a ceiling, so the file stays small for any run."""

import json
from typing import Any

import numpy as np
import pandas as pd

from memcallbacks.analysis.epochs import epochs
from memcallbacks.analysis.selection import traced
from memcallbacks.reports import palette
from memcallbacks.reports.detail import Detail, by_height, floats, stretches, thinned
from memcallbacks.reports.formatting import plain_rows, printable
from memcallbacks.reports.history import History, histories
from memcallbacks.reports.output import Progress
from memcallbacks.reports.overview import Overview
from memcallbacks.store.run_data import ANYWHERE, Records, Where
from memcallbacks.units import short_source

# With plotly.js, which is under 5 MB, these stay under 15 MB.
_BYTES_OF_STEPS = 5_000_000
_POINTS_OF_HISTORIES = 30_000  # shared by all ranks and devices; a point is up to 100 bytes, over all curves
_ROWS_OF_HISTORIES = 6_000
_MOST_STEPS, _MOST_OPS, _MOST_ROWS = 40, 10_000, 1_000

_EPOCHS = "fit epoch stage step_count start_bytes peak_bytes delta_bytes peak_reserved_bytes rss_peak_bytes"
_OPS = "op_index phase module op source alloc_bytes freed_bytes workspace_bytes peak_bytes"
_LEVELS = "allocated_bytes active_bytes reserved_bytes spike_bytes"
_MODULES = "module parameter_bytes gradient_bytes optimizer_bytes activation_bytes peak_bytes"
_TENSORS = "size_bytes category tensor tensor_shape dtype module op source born_op freed_op"


def page_data(overview: Overview, where: Where, step: int | None, progress: Progress) -> dict[str, Any]:
    records, runs = overview.records, []
    wanted = by_height(traced(records, where, step)).head(1)
    for rank in progress(overview.ranks, "Reading ranks"):
        of_rank, status = histories(records, rank), records.status(rank)
        share = len(overview.ranks) * max(len(of_rank), 1)
        rank_epochs, regions = epochs(records, Where(rank)), records.frame("regions", Where(rank))
        for history in of_rank:
            runs.append(
                _history(history, overview, min(max(_POINTS_OF_HISTORIES // share, 8), 4000))
                | _history_tables(history.device, rank_epochs, regions, _ROWS_OF_HISTORIES // 2 // share)
                | {"status": status}
            )
    steps, count = _steps(records, wanted, progress)
    opening = overview.where if where == ANYWHERE and step is None else where
    first: dict[str, Any] = steps[0] if len(wanted) else {"rank": opening.global_rank}
    if not len(wanted) and opening.device is not None:
        first["device"] = opening.device_name
    colours = {"levels": palette.LEVELS, "categories": palette.CATEGORIES, "phases": palette.PHASES}
    return {
        "colours": colours | {"alert": palette.ALERT},
        "first": {key: first.get(key) for key in ("rank", "device", "step")},
        "runs": runs,
        "steps": steps,
        "omittedSteps": count - len(steps),
    }


def _history(history: History, overview: Overview, points: int) -> dict[str, Any]:
    highest = history.steps[["peak_bytes", "rss_bytes"]].max()
    marks = history.marks(overview.findings).head(20)
    return {
        "rank": history.global_rank,
        "device": history.device,
        "stepCount": len(history.steps),
        **{str(name): None if pd.isna(size) else int(size) for name, size in highest.items()},
        "curves": {
            name: [x.tolist(), (y.round(6) if name.endswith("_s") else y.astype(np.int64)).tolist()]
            for name, (x, y) in history.curves(points).items()
        },
        "epochStarts": history.epoch_starts(12),
        "marks": plain_rows(marks[["step", "kind"]]),
    }


def _history_tables(device: str, epochs: pd.DataFrame, regions: pd.DataFrame, most: int) -> dict[str, Any]:
    epochs, most = epochs[epochs["device"] == device], min(max(most, 4), _MOST_ROWS)
    epochs = epochs.assign(peak_reserved_bytes=None) if device == "cpu" else epochs
    kept = thinned(most, floats(epochs["peak_bytes"]))
    of_regions = (
        regions[regions["device"] == device]
        .groupby("region", as_index=False)
        .agg(calls=("depth", "size"), peak_bytes=("peak_bytes", "max"), delta_bytes=("delta_bytes", "max"))
        .sort_values("peak_bytes", ascending=False)
    )
    return {
        "epochs": _table(epochs.iloc[kept], _EPOCHS, len(epochs)),
        "regions": _table(of_regions.head(most), "region calls peak_bytes delta_bytes", len(of_regions)),
    }


def _steps(records: Records, wanted: pd.DataFrame, progress: Progress) -> tuple[list[dict[str, Any]], int]:
    """As many traced steps as there is room for, and how many the run has."""
    rows = _by_interest(traced(records, ANYWHERE), wanted)
    steps: list[dict[str, Any]] = []
    room = _BYTES_OF_STEPS
    for position in progress(range(min(len(rows), _MOST_STEPS)), "Reading traced steps"):
        step = _step(Detail(records, rows.iloc[[position]]))
        room -= len(json.dumps(step, separators=(",", ":")).replace("<", "\\u003c"))
        if room < 0 and steps:
            break
        steps.append(step)
    return steps, len(rows)


def _by_interest(rows: pd.DataFrame, wanted: pd.DataFrame) -> pd.DataFrame:
    """Ranks and devices take turns. Each offers its highest step, its first, its last, and then by height."""
    rows, place = by_height(rows), ["global_rank", "device"]
    of_place = rows.groupby(place)["step"]
    is_end = (rows["step"] == of_place.transform("min")) | (rows["step"] == of_place.transform("max"))
    rows = rows.assign(tier=np.where(of_place.cumcount() == 0, 0, np.where(is_end, 1, 2)))
    rows = rows.sort_values("tier", kind="stable")
    rows = rows.assign(turn=rows.groupby(place).cumcount()).sort_values("turn", kind="stable")
    rows = pd.concat([wanted, rows[wanted.columns]]) if len(wanted) else rows[wanted.columns]
    return rows.drop_duplicates([*place, "step"])


def _step(detail: Detail) -> dict[str, Any]:
    ops = detail.ops
    kept = thinned(_MOST_OPS, *(floats(ops[f"{name}_bytes"]) for name in ("allocated", "spike", "alloc")))
    live = " ".join(name for name in ops.columns if name.startswith("live_") and ops[name].any())
    levels = "allocated_bytes spike_bytes" if detail.device == "cpu" else _LEVELS
    shown = ops.iloc[kept]
    modules = detail.modules
    weight = modules[_MODULES.split()[1:-1]].sum(axis=1)
    modules = modules.loc[weight.sort_values(ascending=False, kind="stable").index[:_MOST_ROWS].sort_values()]
    return {
        "rank": detail.global_rank,
        "device": detail.device,
        "step": detail.step,
        "quantity": detail.quantity,
        "sentence": printable(detail.peak),
        "peak_bytes": detail.peak.peak_bytes,
        "peakOp": None if detail.peak.op is None else int(floats(shown["peak_bytes"]).argmax()),
        "phases": stretches(shown["phase"]),
        "ops": _table(shown, f"{_OPS} {levels} {live}", len(ops)),
        "modules": _table(modules, _MODULES, len(detail.modules)),
        "tensors": _table(detail.tensors.head(_MOST_ROWS), _TENSORS, len(detail.tensors)),
        "alive": _alive(detail.tensors),
    }


def _alive(tensors: pd.DataFrame) -> dict[str, Any]:
    """Bytes at the peak by module and category. Small groups beyond the ceiling go to the root."""
    keys = ["module", "category"]
    groups = tensors.fillna({"module": ""}).groupby(keys)["size_bytes"].sum().reset_index()
    groups = groups.sort_values("size_bytes", ascending=False, ignore_index=True)
    groups.loc[2 * _MOST_ROWS :, "module"] = ""
    groups = groups.groupby(keys)["size_bytes"].sum().reset_index()
    return _table(groups, "module category size_bytes", len(groups))


def _table(table: pd.DataFrame, names: str, total: int) -> dict[str, Any]:
    """Column by column, and packed: each text is listed once, and numbers are differences, most of them 0."""
    columns: dict[str, Any] = {}
    for name in names.split():
        column = table[name]
        if column.isna().all():
            continue
        if not pd.api.types.is_numeric_dtype(column):
            codes, words = pd.factorize(column)
            columns[name] = {"words": [_word(name, word) for word in words], "codes": codes.tolist()}
        elif column.isna().any():
            columns[name] = {"values": column.astype(object).where(column.notna(), None).tolist()}
        else:
            columns[name] = {"changes": np.diff(column.to_numpy(np.int64), prepend=0).tolist()}
    return {"columns": columns, "length": len(table), "total": total}


def _word(column: str, word: Any) -> str:
    if column == "tensor_shape":
        return " \N{MULTIPLICATION SIGN} ".join(map(str, word)) or "scalar"
    return printable(short_source(word) if column == "source" else word)
