"""The conditions of `memcallbacks check`."""

from dataclasses import dataclass
from fractions import Fraction

from memcallbacks.analysis.peak import Peak, peak
from memcallbacks.diagnosis import findings
from memcallbacks.errors import UsageError
from memcallbacks.reports.formatting import counted
from memcallbacks.reports.overview import describe_endings, ranks_by_ending
from memcallbacks.store.run_data import ANYWHERE, Records
from memcallbacks.units import format_bytes

_TOLERANCE = Fraction(5, 100)
_TELLING_STEPS = 25


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    peak_bytes: int | None = None
    limit_bytes: int | None = None


def run_checks(
    records: Records,
    max_peak: int | None,
    no_leaks: bool,
    baseline: Records | None,
    tolerance: Fraction | None,
) -> list[Check]:
    counts = (len(records.log("steps", rank, ["step"])["step"].unique()) for rank in records.ranks())
    if not (step_count := next(filter(None, counts), 0)):
        raise UsageError(f"{records.path} has no steps, so there is nothing to check.")
    checks = []
    if endings := ranks_by_ending(records):
        checks.append(Check("finished", False, describe_endings(endings)))
    if max_peak is not None or baseline is not None:
        found = _known_peak(records)
        if max_peak is not None:
            checks.append(_within("max-peak", found, max_peak, ""))
        if baseline is not None:
            earlier = _known_peak(baseline).peak_bytes or 0
            tolerance = _TOLERANCE if tolerance is None else tolerance
            reason = f" (the baseline's {format_bytes(earlier)} and {float(tolerance * 100):g}%)"
            checks.append(_within("baseline", found, int(earlier * (1 + tolerance)), reason))
    if no_leaks:
        checks.append(_no_leaks(records, step_count))
    return checks


def _known_peak(records: Records) -> Peak:
    found = peak(records, ANYWHERE)
    if found.peak_bytes is None:
        raise UsageError(
            f"{records.path} has no peak to check: no step has a measured level of tensor memory."
        )
    return found


def _within(name: str, found: Peak, limit: int, reason: str) -> Check:
    size = found.peak_bytes or 0
    margin = f"{format_bytes(abs(size - limit))} {'over' if size > limit else 'under'}"
    detail = f"{format_bytes(size)} is {margin} the limit of {format_bytes(limit)}{reason}."
    if size > limit:
        detail += f" {found}"
    elif not found.exact:
        detail += " That is only a lower bound; track with reset_peaks=True and no other profiler."
    return Check(name, size <= limit and found.exact, detail, size, limit)


def _no_leaks(records: Records, step_count: int) -> Check:
    table = findings(records, ANYWHERE)
    leaks = table[table["kind"] == "leak"]
    notes = (note for rank in records.ranks() for note in records.notes(rank))
    failures = [note["message"] for note in notes if note.get("topic") in ("LeakWatcher", "HostWatcher")]
    if leaks.empty and failures:
        return Check("no-leaks", False, f"The search for leaks is incomplete: {failures[0]}")
    if leaks.empty:
        doubt = " A run this short may hide one." if step_count < _TELLING_STEPS else ""
        return Check("no-leaks", True, f"No leak was found in {counted(step_count, 'step')}.{doubt}")
    more = f" The summary has {len(leaks) - 1} more." if len(leaks) > 1 else ""
    return Check("no-leaks", False, f"{leaks['message'].iloc[0]}{more}")
