"""The part of the summary that says what one step holds at its peak."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from rich.table import Table

from memcallbacks.analysis.layers import MODEL, NO_MODULE, Layers, layers, lines
from memcallbacks.analysis.ops import top_ops
from memcallbacks.analysis.traced_step import TracedStep, known
from memcallbacks.events.model import CATEGORIES
from memcallbacks.names import short_source
from memcallbacks.reports.formatting import LEAST_SHARE, percent
from memcallbacks.reports.step_tables import largest_categories
from memcallbacks.reports.text_tables import rendered, table
from memcallbacks.units import format_bytes

_ENOUGH = 0.75  # of the level
_SLACK = 0.1  # on a GPU, equal requests get blocks of somewhat different sizes


def size_cell(size: Any, signed: bool = False) -> str:
    return "-" if pd.isna(size) else format_bytes(size, signed=signed)


class StepSummary:
    """A step's tables, which are computed once and then shown with as many rows as fit."""

    def __init__(self, step: TracedStep, *, is_peak: bool) -> None:
        self._title = "At the peak" if is_peak else f"Step {step.step}"
        self._step, self._names, self._layers = step, Layers(step), layers(step)
        self._categories = largest_categories(step).set_index("category")["size_bytes"]
        by_line = lines(step)
        innermost = by_line["library_source"].fillna(by_line["source"])
        self._lines = (
            by_line["size_bytes"].groupby(innermost).sum().sort_values(ascending=False, kind="stable")
        )
        self._lines = self._lines[self._lines >= LEAST_SHARE * self._categories.sum()]
        self._ops = self._repeated_calls(top_ops([step], len(step.ops)))

    def sections(self, rows: int) -> Iterator[str]:
        tables = [self._parts(self._title, self._categories, rows)]
        if len(self._lines) and rows > 1:
            tables.append(self._parts("By line", self._lines.rename(short_source), rows))
        yield rendered(*tables)
        if (self._layers["layer"] != NO_MODULE).any():
            yield rendered(self._by_layer(rows))
        if self._ops:
            yield rendered(self._top_ops(rows))

    def _size_and_share(self, size: int) -> list[str]:
        return [size_cell(size), percent(size / self._categories.sum())]

    def _parts(self, title: str, sizes: pd.Series, rows: int) -> Table:
        cells = [[str(name), *self._size_and_share(size)] for name, size in sizes.items()]
        return table([title, "Size", ""], self._with_rest(cells, sizes, rows), [title])

    def _with_rest(self, cells: list[list[str]], sizes: pd.Series, rows: int) -> list[list[str]]:
        """The first rows, and one for all the others."""
        if len(cells) <= rows + 1:
            return cells
        return [*cells[:rows], [f"{len(cells) - rows} more", *self._size_and_share(sizes.iloc[rows:].sum())]]

    def _by_layer(self, rows: int) -> Table:
        """The kinds of layer; or whole blocks, if there are too many kinds for a few rows to tell much."""
        kinds = self._layers
        if kinds["size_bytes"].head(rows + 1).sum() < _ENOUGH * kinds["size_bytes"].sum():
            kinds = layers(self._step, depth=0)
        cells = []
        for row in kinds.to_dict("records"):
            main = max(CATEGORIES, key=lambda category: row[f"{category}_bytes"])
            part = f"{row[f'{main}_bytes'] / (row['size_bytes'] or 1):4.0%} {main}"
            name = row["layer"] + _times(known(row["layer_count"]) or 1)
            cells.append([name, *self._size_and_share(row["size_bytes"]), part])
        cells = self._with_rest(cells, kinds["size_bytes"], rows)
        headers = ["By layer", "Size", "", "Largest part"]
        return table(headers, cells, ["By layer", "Largest part"], "By layer", spare=["Largest part"])

    def _repeated_calls(self, ranked: pd.DataFrame) -> list[list[Any]]:
        """The rows of `top_ops()`, in groups of the same call in repeated layers."""
        groups: list[list[Any]] = []
        latest: dict[tuple[Any, ...], list[Any]] = {}
        for op in ranked.query("alloc_bytes > 0 or workspace_bytes > 0").itertuples():
            key = (op.op, op.phase, self._names.folded(known(op.module)), known(op.source))
            if key not in latest or not _are_alike(latest[key][0], op):
                groups.append([])
                latest[key] = groups[-1]
            latest[key].append(op)
        return groups

    def _top_ops(self, rows: int) -> Table:
        """The largest calls. The last gives way to a larger workspace, which can set the peak too."""
        top, rest = self._ops[: rows - 1], self._ops[rows - 1 :]
        if rest:
            widest = max(rest, key=lambda calls: max(calls[0].alloc_bytes, calls[0].workspace_bytes))
            top.append(widest if top else rest[0])
        cells = []
        for calls in top:
            op = calls[0]
            name = op.op.removeprefix("aten::") + _times(len(calls))
            cells.append(
                [name, op.phase, self._where(calls), *map(size_cell, (op.alloc_bytes, op.workspace_bytes))]
            )
        headers = ["Top operators", "Phase", "Where", "Allocates", "Workspace"]
        return table(headers, cells, headers[:3], "Where", spare=["Phase"])

    def _where(self, calls: list[Any]) -> str:
        """The module of some calls, or their line if they are in no layer."""
        op, is_repeated = calls[0], len({known(each.module) for each in calls}) > 1
        module = (self._names.folded if is_repeated else self._names.short)(op.module)
        if module not in (MODEL, NO_MODULE):
            return module
        line = known(op.library_source) or known(op.source)
        return short_source(line) if line else "(compiled)" if op.compiled else "-"


def _times(count: int) -> str:
    return f" x{count}" if count > 1 else ""


def _are_alike(a: Any, b: Any) -> bool:
    pairs = (a.alloc_bytes, b.alloc_bytes), (a.workspace_bytes, b.workspace_bytes)
    return all(abs(x - y) <= _SLACK * max(a.alloc_bytes, a.workspace_bytes) for x, y in pairs)
