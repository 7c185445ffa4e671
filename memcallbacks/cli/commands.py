"""What each command does. Results go to stdout, and progress to stderr."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import track

from memcallbacks.analysis.compare import compare
from memcallbacks.cli.checks import run_checks
from memcallbacks.reports.exports import export
from memcallbacks.reports.formatting import for_terminal, plain_rows, printable
from memcallbacks.reports.overview import Overview
from memcallbacks.reports.page import write_page
from memcallbacks.reports.summary import summary
from memcallbacks.run import local_path, open_records
from memcallbacks.store.run_data import Records, Where

_STDERR = Console(stderr=True)


def _summary(arguments: Namespace) -> int:
    records = _open(arguments.run)
    with _STDERR.status("Summing up"):
        overview = Overview(records)
        text = _json(_facts(overview)) if arguments.json else summary(overview)
    print(text)
    return 0


def _facts(overview: Overview) -> dict[str, Any]:
    records, detail = overview.records, overview.detail
    return {
        "path": records.path,
        "peak": overview.peak,
        "status": {str(rank): records.status(rank) for rank in overview.ranks},
        "missing_ranks": records.missing_ranks(),
        "oom": overview.oom,
        "findings": overview.findings,
        "notes": overview.notes,
        "epochs": overview.epochs,
        "breakdown": detail.breakdown if detail else [],
        "modules": detail.modules if detail else [],
        "top_ops": detail.top_ops(20) if detail else [],
    }


def _report(arguments: Namespace) -> int:
    path, where = local_path(arguments.output), Where(arguments.rank, arguments.device)
    write_page(_open(arguments.run), path, where, arguments.step, _progress)
    return _wrote(path, arguments)


def _export(arguments: Namespace) -> int:
    path = local_path(arguments.output)
    export(_open(arguments.run), path, arguments.format, arguments.table, arguments.rank, _progress)
    return _wrote(path, arguments)


def _compare(arguments: Namespace) -> int:
    a, b = _open(arguments.a), _open(arguments.b)
    with _STDERR.status("Comparing"):
        comparison = compare(a, b)
    print(_json(comparison) if arguments.json else for_terminal(comparison))
    return 0


def _check(arguments: Namespace) -> int:
    records, baseline = _open(arguments.run), _open(arguments.baseline) if arguments.baseline else None
    with _STDERR.status("Checking"):
        checks = run_checks(records, arguments.max_peak, arguments.no_leaks, baseline, arguments.tolerance)
    passed = all(check.passed for check in checks)
    lines = [
        printable(f"{'ok    ' if check.passed else 'FAILED'} {check.name}: {check.detail}")
        for check in checks
    ]
    print(_json({"passed": passed, "checks": checks}) if arguments.json else for_terminal("\n".join(lines)))
    return 0 if passed else 1


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "summary": _summary,
    "report": _report,
    "export": _export,
    "compare": _compare,
    "check": _check,
}


def _open(place: str) -> Records:
    with _STDERR.status("Opening the run"):
        return open_records(place)


def _progress(items: Sequence[Any], work: str) -> Iterable[Any]:
    return track(items, work, console=_STDERR, transient=True) if _STDERR.is_terminal else items


def _wrote(path: Path, arguments: Namespace) -> int:
    print(_json({"path": path}) if arguments.json else for_terminal(printable(f"Wrote {path}")))
    return 0


def _json(value: Any) -> str:
    return json.dumps(_plain(value), indent=2, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return plain_rows(value)
    if is_dataclass(value):
        names = [field.name for field in fields(value) if not field.name.startswith("_")]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if pd.isna(value) else value.item() if isinstance(value, np.generic) else value
