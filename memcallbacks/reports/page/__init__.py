"""The HTML report: one file, with its data, its script and plotly.js inside."""

import json
import re
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

import pandas as pd

from memcallbacks.reports.formatting import path_parts
from memcallbacks.reports.output import replacing
from memcallbacks.reports.overview import Overview
from memcallbacks.reports.page.data import page_data
from memcallbacks.store.run_data import Filter, RunData
from memcallbacks.terminal import printable
from memcallbacks.units import counted

_FINDINGS_AT_FIRST = 4  # any more would push the timeline off the first screen
_MOST_FINDINGS = 200


def write_page(run: RunData, path: Path, where: Filter, step: int | None) -> None:
    from plotly.offline import get_plotlyjs

    with replacing(path, run) as target:
        overview = Overview(run)
        data = json.dumps(page_data(overview, where, step), separators=(",", ":"), allow_nan=False)
        page = Template(_asset("report.html")).substitute(
            name=_text("/".join(path_parts(run.path)[-2:])),
            opening=_opening(overview),
            data=data.replace("<", "\\u003c"),  # or a name could end the script element
            style=_asset("report.css"),
            script="".join(map(_asset, ("tables.js", "charts.js", "report.js"))),
            plotly=get_plotlyjs(),
        )
        target.write_text(page, encoding="utf-8")


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _opening(overview: Overview) -> str:
    parts = [f'<p id="peak">{_text(overview.peak)}</p>', f'<p class="quiet">{_text(overview.extent)}</p>']
    caveats = filter(None, [overview.origin, overview.endings])
    parts += [f'<p class="finding warning">{_text(caveat)}</p>' for caveat in caveats]
    if overview.oom:
        lines = "\n".join(map(_text, str(overview.oom).split("\n")))
        parts.append(f'<pre id="oom" class="finding error">{lines}</pre>')
    items = [_finding(row) for _, row in overview.other_findings.head(_MOST_FINDINGS).iterrows()]
    if more := len(overview.other_findings) - len(items):
        items.append(f'<p class="quiet">findings() has {counted(more, "more finding")}.</p>')
    items += [f'<p class="finding info"><b>note</b> {_prose(note)}</p>' for note in overview.notes]
    if len(items) > _FINDINGS_AT_FIRST + 1:
        rest = items[_FINDINGS_AT_FIRST:]
        folded = f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>"
        items[_FINDINGS_AT_FIRST:] = [folded]
    findings = "\n".join(items) or '<p class="quiet">No findings.</p>'
    return "\n".join([*parts, f'<div id="findings">{findings}</div>'])


def _finding(row: pd.Series) -> str:
    advice = "" if pd.isna(row["advice"]) else f' <span class="advice">{_prose(row["advice"])}</span>'
    kind = _text(row["kind"]).replace("_", " ")
    return f'<p class="finding {_text(row["severity"])}"><b>{kind}</b> {_prose(row["message"])}{advice}</p>'


def _prose(text: object) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", _text(text))


def _text(text: object) -> str:
    return escape(printable(text))
