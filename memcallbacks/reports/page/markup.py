"""The parts of the page that no switch changes, as HTML."""

import re
from html import escape
from typing import Any

import pandas as pd

from memcallbacks.reports.overview import Overview
from memcallbacks.reports.page.absences import why_no_savings
from memcallbacks.terminal import printable
from memcallbacks.units import counted, format_bytes

_FINDINGS_AT_FIRST = 4  # any more would push the peak's parts off the first screen
_MOST_FINDINGS = 200


def opening(overview: Overview) -> str:
    """The peak, the caveats and the findings."""
    parts = [f'<p id="peak">{text(overview.peak)}</p>', f'<p class="quiet">{text(overview.extent)}</p>']
    caveats = filter(None, [overview.origin, overview.endings])
    parts += [f'<p class="finding warning">{text(caveat)}</p>' for caveat in caveats]
    if overview.oom:
        parts.append(f'<pre id="oom" class="finding error">{_lines(overview.oom)}</pre>')
    items = [_finding(row) for _, row in overview.other_findings.head(_MOST_FINDINGS).iterrows()]
    if more := len(overview.other_findings) - len(items):
        items.append(f'<p class="quiet">findings() has {counted(more, "more finding")}.</p>')
    items += [f'<p class="finding info"><b>note</b> {_prose(note)}</p>' for note in overview.notes]
    if len(items) > _FINDINGS_AT_FIRST + 1:
        rest = items[_FINDINGS_AT_FIRST:]
        folded = f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>"
        items[_FINDINGS_AT_FIRST:] = [folded]
    findings = "\n".join(items) or ("" if overview.oom else '<p class="quiet">No findings.</p>')
    return "\n".join([*parts, f'<div id="findings">{findings}</div>'])


def _finding(row: pd.Series) -> str:
    advice = "" if pd.isna(row["advice"]) else f' <span class="advice">{_prose(row["advice"])}</span>'
    kind = text(row["kind"]).replace("_", " ")
    return f'<p class="finding {text(row["severity"])}"><b>{kind}</b> {_prose(row["message"])}{advice}</p>'


def savings(overview: Overview) -> str:
    """The changes that would lower the peak, each with its line to paste."""
    changes, title = overview.savings, overview.savings_title
    if changes.empty:
        return f'<h2>{title}</h2><p class="quiet">{text(why_no_savings(overview))}</p>'
    first = changes.iloc[0]
    rank = f" of rank {first['global_rank']}" if len(overview.ranks) > 1 else ""
    cut = " The step failed before its end, so each peak may be higher." if first["is_lower_bound"] else ""
    return (
        f"<h2>{title} on {text(first['device'])}{rank}</h2>"
        f'<p class="quiet">Each change is predicted alone.{cut} Click a line of code to select it.</p>'
        + "\n".join(map(_saving, changes.itertuples()))
    )


def _saving(row: Any) -> str:
    before, after = row.saving_bytes + row.predicted_peak_bytes, row.predicted_peak_bytes
    results = "<em>The results change.</em>" if row.changes_results else "The results stay the same."
    return (
        f'<div class="saving"><div><b>{text(row.change).replace("_", " ")}</b> saves {1 - after / before:.0%}'
        f'<div class="quiet">from {format_bytes(before)} to {format_bytes(after)}</div></div>'
        f'<div><pre>{_lines(row.how)}</pre><div class="quiet">{_prose(row.cost)} {results}</div></div></div>'
    )


def text(value: object) -> str:
    return escape(printable(value))


def _lines(value: object) -> str:
    return "\n".join(map(text, str(value).split("\n")))


def _prose(value: object) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", text(value))
