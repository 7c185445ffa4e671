"""What each command does. Results go to stdout, and progress to stderr."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from rich.console import Console

from memcallbacks import progress
from memcallbacks.cli.checks import run_checks
from memcallbacks.cli.watch import watch
from memcallbacks.reports.formatting import plain_rows
from memcallbacks.reports.step_tables import known_modules, largest_categories
from memcallbacks.run import Run, compare, load, overview_of, warn_if_stale
from memcallbacks.terminal import PrintedText, printable

_STDERR = Console(stderr=True)


def _summary(arguments: Namespace) -> int:
    run = _open(arguments.run)
    with _STDERR.status("Summing up"):
        text = _json(_facts(run)) if arguments.json else run.summary()
    print(text)
    return 0


def _facts(run: Run) -> dict[str, Any]:
    overview = overview_of(run)
    step = overview.traced_step
    top_ops = run.top_ops(step=step.step, global_rank=step.global_rank, device=step.device) if step else None
    return {
        "path": run.path,
        "simulated": run.simulated,
        "peak": overview.peak,
        "status": run.status,
        "missing_ranks": run.missing_ranks,
        "oom": overview.oom,
        "findings": overview.findings,
        "savings": overview.savings,
        "notes": overview.notes,
        "epochs": overview.epochs,
        "breakdown": largest_categories(step) if step else [],
        "modules": known_modules(step) if step else [],
        "top_ops": top_ops if step else [],
    }


def _report(arguments: Namespace) -> int:
    run, rank = _open(arguments.run), arguments.rank
    with progress.shown():
        path = run.to_html(arguments.output, step=arguments.step, global_rank=rank, device=arguments.device)
    return _wrote(path, arguments)


def _export(arguments: Namespace) -> int:
    run, rank = _open(arguments.run), arguments.rank
    with progress.shown():
        path = run.export(arguments.output, arguments.format, table=arguments.table, global_rank=rank)
    return _wrote(path, arguments)


def _compare(arguments: Namespace) -> int:
    a, b = _open(arguments.a), _open(arguments.b)
    with _STDERR.status("Comparing"):
        comparison = compare(a, b)
    lines = map(printable, str(comparison).split("\n"))
    print(_json(comparison) if arguments.json else PrintedText("\n".join(lines)))
    return 0


def _check(arguments: Namespace) -> int:
    run, baseline = _open(arguments.run), _open(arguments.baseline) if arguments.baseline else None
    warn_if_stale(run)
    with _STDERR.status("Checking"):
        checks = run_checks(run, arguments.max_peak, arguments.no_leaks, baseline, arguments.tolerance)
    passed = all(check.passed for check in checks)
    lines = [printable(f"{'ok    ' if c.passed else 'FAILED'} {c.name}: {c.detail}") for c in checks]
    if run.simulated:
        overview = overview_of(run)
        lines[:0] = map(printable, [overview.origin, *overview.doubts.values()])
    facts = {"passed": passed, "checks": checks, "simulated": run.simulated}
    print(_json(facts) if arguments.json else PrintedText("\n".join(lines)))
    return 0 if passed else 1


def _watch(arguments: Namespace) -> int:
    watch(arguments.run, arguments.interval, once=arguments.once)
    return 0


COMMANDS = {
    "summary": _summary,
    "report": _report,
    "export": _export,
    "compare": _compare,
    "check": _check,
    "watch": _watch,
}


def _open(place: str) -> Run:
    with _STDERR.status("Opening the run"):
        return load(place)


def _wrote(path: Path, arguments: Namespace) -> int:
    print(_json({"path": path}) if arguments.json else PrintedText(printable(f"Wrote {path}")))
    return 0


def _json(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value, enc_hook=_as_builtin), indent=2)


def _as_builtin(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return plain_rows(value)
    return value.item() if isinstance(value, np.generic) else str(value)
