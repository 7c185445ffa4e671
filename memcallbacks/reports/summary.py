"""The one-screen summary of a run."""

from collections.abc import Iterator, Sequence

import pandas as pd

from memcallbacks.diagnosis.oom import abridged
from memcallbacks.reports.formatting import from_here, plain_rows, telling_epochs
from memcallbacks.reports.overview import Overview
from memcallbacks.reports.step_summary import StepSummary, size_cell
from memcallbacks.reports.text_tables import rendered, table
from memcallbacks.savings import BEST
from memcallbacks.terminal import PrintedText, paragraph, printable
from memcallbacks.units import counted

_HEIGHT = 45
_MOST_EPOCHS = 4


def summary(overview: Overview) -> PrintedText:
    traced = None if overview.oom else overview.traced_step  # the error's account has its own breakdown
    step = StepSummary(traced, is_peak=overview.peak.traced) if traced else None
    for rows in (6, 5, 4, 3, 2, 1):  # the most that fit on the screen
        text = "\n\n".join(filter(None, _sections(overview, step, rows)))
        if text.count("\n") < _HEIGHT:
            break
    return PrintedText(text)


def _sections(overview: Overview, step: StepSummary | None, rows: int) -> Iterator[str]:
    opening = (overview.origin, overview.peak, overview.extent, overview.endings)
    yield "\n".join(paragraph(text, 4) for text in opening if text)
    if overview.oom:
        yield _out_of_memory(abridged(overview.oom, rows - 1), 22 + 2 * rows)
    yield _epochs(overview, min(rows + 1, _MOST_EPOCHS))
    if step:
        yield from step.sections(rows)
        yield _savings(overview)
    yield _findings(overview.other_findings, rows)
    yield _listed([paragraph(f"Note: {note}", 4) for note in overview.notes], (rows + 1) // 2, "note")
    yield _location(overview)


def _epochs(overview: Overview, rows: int) -> str:
    epochs = overview.epochs
    if len(epochs) > 1:
        epochs = epochs[(epochs["stage"] != "sanity").fillna(True)]
    if epochs.empty:
        return ""
    shown = telling_epochs(epochs, rows)
    shown = sorted({*shown, *(row + 1 for row in shown if row + 2 in shown)})  # dots would take its line
    several_fits = epochs["fit"].nunique() > 1
    cells: list[Sequence[str]] = []
    for previous, position in zip([-1, *shown], shown, strict=False):
        row = epochs.iloc[position]
        if position > previous + 1:
            cells.append(["..."])
        number = "-" if pd.isna(row["epoch"]) else str(row["epoch"])
        cells.append(
            [
                f"{number} (fit {row['fit']})" if several_fits else number,
                "-" if pd.isna(row["stage"]) else row["stage"],
                *map(size_cell, row[["start_bytes", "peak_bytes"]]),
                size_cell(row["delta_bytes"], signed=True),
                size_cell(row["peak_reserved_bytes"]),
                "-" if pd.isna(row["rss_peak_bytes"]) else overview.format_rss(row["rss_peak_bytes"]),
            ]
        )
    headers = ["Epoch", "Stage", "Start", "Peak", "Change", "Reserved", "RSS peak"]
    on_cpu = epochs["device"].iloc[0] == "cpu"  # which has no cache
    useful = [
        column
        for column, header in enumerate(headers)
        if any(row[column:] and row[column] != "-" for row in cells) and not (on_cpu and header == "Reserved")
    ]
    cells = [[row[column] for column in useful] if row[1:] else row for row in cells]
    return rendered(
        table([headers[column] for column in useful], cells, headers[:2], spare=["Start", "Change"])
    )


def _savings(overview: Overview) -> str:
    if (changes := overview.savings).empty:
        return ""
    cells = [
        (
            row.change,
            size_cell(row.predicted_peak_bytes),
            f"{row.saving_bytes / (row.saving_bytes + row.predicted_peak_bytes):.0%}",
            "change" if row.changes_results else "the same",
        )
        for row in changes.head(BEST).itertuples()
    ]
    title = overview.savings_title
    best = rendered(table([title, "Predicted", "Saves", "Results"], cells, [title]))
    more = f"{counted(len(changes) - BEST, 'more change')}, and " if len(changes) > BEST else ""
    return f"{best}\nsavings() has {more}the line to paste for each."


def _findings(findings: pd.DataFrame, rows: int) -> str:
    """The first findings, with one of each kind before any second: ranks tend to repeat each other."""
    repeat = findings.groupby(["severity", "kind"]).cumcount()
    first = findings.loc[repeat.sort_values(kind="stable").index[: (rows + 1) // 2]]
    items = []
    for row in plain_rows(first):
        advice = row["advice"] if row["severity"] != "info" and rows > 2 else None
        words = filter(None, [f"{row['severity'].capitalize()}:", row["message"], advice])
        items.append(paragraph(" ".join(words), rows + 2))
    if more := len(findings) - len(first):
        items.append(f"findings() has {counted(more, 'more finding')}.")
    return "\n".join(items)


def _out_of_memory(explanation: str, most: int) -> str:
    lines = "\n".join(paragraph(line, most) for line in explanation.split("\n") if line.strip()).split("\n")
    return "\n".join(lines if len(lines) <= most else [*lines[:most], "... print(run.oom) tells the rest."])


def _location(overview: Overview) -> str:
    """Where the run is. The line is never wrapped or cut, so that it can be copied."""
    path, kind = overview.run.path, overview.run.manifest.get("imported_from")
    lead = f"Read from the {kind}" if kind else "Stored in"
    return "" if path is None else printable(f"{lead} {from_here(path)}")


def _listed(items: list[str], most: int, noun: str) -> str:
    more = [f"The HTML report has {counted(len(items) - most, f'more {noun}')}."] if len(items) > most else []
    return "\n".join([*items[:most], *more])
