"""How a run shows in a notebook. It sets no colour of text or ground, so it suits every theme."""

import html
from collections.abc import Iterator
from typing import Any

import pandas as pd

from memcallbacks.analysis.layers import NO_MODULE, layers, lines
from memcallbacks.reports import palette
from memcallbacks.reports.formatting import from_here, percent, plain_rows, telling_epochs
from memcallbacks.reports.notebook_columns import heading, key_columns, readable, wanted_columns
from memcallbacks.reports.notebook_tables import NO_MATHS
from memcallbacks.reports.overview import Overview
from memcallbacks.reports.step_tables import largest_categories
from memcallbacks.terminal import printable
from memcallbacks.units import counted, format_bytes

_ROWS = 8
_BAR_EMS = 10
# Styles are inline, as notebooks strip style sheets from what they do not trust.
_TABLE = "margin: 0 0 0.4em; table-layout: auto"
_CELL = "padding: 0.2em 0.7em; vertical-align: top"
_CODE = "margin: 0; white-space: pre-wrap; font-family: monospace; background: none; color: inherit"
_FAINT = "font-size: smaller; opacity: 0.75"


def run_html(overview: Overview) -> str:
    return f'<div class="{NO_MATHS}">{"".join(_sections(overview))}</div>'


def _sections(overview: Overview) -> Iterator[str]:
    if overview.oom:
        explanation = "\n".join(map(_text, str(overview.oom).split("\n")))
        yield f'<pre style="{_CODE}">{explanation}</pre>'
    else:
        yield f"<p><b>{_text(overview.peak)}</b></p>"
    yield f"<p>{_text(' '.join(filter(None, [overview.extent, overview.origin, overview.endings])))}</p>"
    yield _findings(overview.other_findings)
    if step := overview.traced_step:
        when = "At the peak" if overview.peak.traced else f"At the peak of step {step.step}"
        by_layer, by_line = layers(step), lines(step).dropna(subset=["source", "library_source"], how="all")
        yield _sizes(
            f"{when}, by category", largest_categories(step), ["category"], step.peak_bytes, "breakdown"
        )
        if (by_layer["layer"] != NO_MODULE).any():
            yield _sizes("By kind of layer", by_layer, ["layer", "layer_count"], step.peak_bytes, "layers")
        yield _sizes("By line", by_line, ["source", "library_source"], step.peak_bytes, "lines")
        yield _savings(overview)
    yield _epochs(overview.epochs)
    for note in overview.notes:
        yield f"<p>Note: {_text(note)}</p>"
    if overview.run.path is not None:
        yield f'<p style="{_FAINT}">{_text(from_here(overview.run.path))}</p>'


def _findings(findings: pd.DataFrame) -> str:
    items = []
    for row in plain_rows(findings.head(_ROWS)):
        severity, message, advice = (_text(row[name] or "") for name in ("severity", "message", "advice"))
        items.append(f"<li><b>{severity.capitalize()}:</b> {message} {advice}</li>")
    return _section("Findings", f"<ul>{''.join(items)}</ul>", len(findings), "findings")


def _sizes(title: str, table: pd.DataFrame, names: list[str], level: int, method: str) -> str:
    """The largest parts of a level, each with a bar in the colours of its categories."""
    top = table.head(_ROWS)
    cells = _cells(top, key_columns(top, [*names, "size_bytes"]))
    cells["share"] = [_text(percent(size / level)) for size in top["size_bytes"]]
    cells[""] = [_bar(row, level) for row in top.to_dict("records")]
    return _section(title, _table(cells, top), len(table), method)


def _bar(row: dict[Any, Any], level: int) -> str:
    parts = []
    for category, colour in palette.CATEGORIES.items():
        size = row["size_bytes"] if row.get("category") == category else row.get(f"{category}_bytes", 0)
        if size:
            style = f"display: inline-block; height: 0.8em; width: {_BAR_EMS * size / level:.2f}em"
            tip = f"{category} {format_bytes(size)}"
            parts.append(f'<span title="{tip}" style="{style}; background-color: {colour}"></span>')
    return f'<span style="white-space: nowrap">{"".join(parts)}</span>'


def _savings(overview: Overview) -> str:
    if (changes := overview.savings).empty:
        return ""
    top = changes.head(_ROWS)
    cells = _cells(top, ["change", "saving_bytes", "predicted_peak_bytes"])
    cells["results"] = ["change" if changes_results else "same" for changes_results in top["changes_results"]]
    cells["how"] = [
        f'<pre style="{_CODE}">{"<br>".join(map(_text, how.splitlines()))}</pre>'
        for how in top["how"].fillna("")
    ]
    return _section(overview.savings_title, _table(cells, top), len(changes), "savings")


def _epochs(epochs: pd.DataFrame) -> str:
    if epochs.empty:
        return ""
    rows = epochs.iloc[telling_epochs(epochs, _ROWS)]
    cells = _cells(rows, key_columns(rows, wanted_columns(rows, "epochs")))
    return _section("Epochs", _table(cells, rows), len(epochs), "epochs")


def _section(title: str, body: str, rows: int, method: str) -> str:
    """A heading and its body, if that has any rows, and where to find those that it leaves out."""
    more = f'<p style="{_FAINT}">{method}() has {counted(rows - _ROWS, "more row")}.</p>' * (rows > _ROWS)
    return f'<p style="margin: 1em 0 0.2em"><b>{title}</b></p>{body}{more}' if rows else ""


def _cells(table: pd.DataFrame, columns: list[str]) -> dict[str, list[str]]:
    return {name: list(map(_text, texts)) for name, texts in readable(table[columns]).items()}


def _table(cells: dict[str, list[str]], values: pd.DataFrame) -> str:
    """A table of cells that are HTML already. Those whose `values` are numbers keep to the right."""
    numbers = {"share", *values.select_dtypes("number")}
    styles = [f"{_CELL}; text-align: {'right' if name in numbers else 'left'}" for name in cells]

    def row(tag: str, texts: Any) -> str:
        pairs = zip(styles, texts, strict=True)
        return "<tr>" + "".join(f'<{tag} style="{style}">{text}</{tag}>' for style, text in pairs) + "</tr>"

    body = "".join(row("td", texts) for texts in zip(*cells.values(), strict=True))
    head = row("th", map(heading, cells))
    return f'<table style="{_TABLE}"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _text(value: object) -> str:
    return html.escape(printable(value))
