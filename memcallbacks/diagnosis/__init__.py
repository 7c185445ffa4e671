"""What is wrong with a run's memory, or could be better. Each finding has its evidence and one fix."""

from collections.abc import Iterator

import pandas as pd

from memcallbacks.diagnosis import crashes, imbalance, leftovers, waste
from memcallbacks.diagnosis.finding import Finding, ranked, to_table
from memcallbacks.diagnosis.growth import host, jumps, leaks
from memcallbacks.diagnosis.peaks import patterns
from memcallbacks.diagnosis.series import series_of
from memcallbacks.store.notes import Note
from memcallbacks.store.run_data import Filter, RunData

_LEAKS = (*leaks.DETECTORS, *host.DETECTORS)
_OTHERS = (*jumps.DETECTORS, *patterns.DETECTORS, waste.wastes, leftovers.leftovers)
_LAST_FITS = 8  # the other detectors read traces, so they look at these alone


def findings(run: RunData, where: Filter) -> pd.DataFrame:
    """One row per finding, the most severe first."""
    return to_table(diagnose(run, where))


def diagnose(run: RunData, where: Filter) -> list[Finding]:
    wanted = run.ranks_in(where)
    if where.device is not None:
        run.frame("steps", where, ["device"])  # raises if the run has no such device
    devices = None if where.device is None else (None, where.device_name)
    return ranked(each for each in _of_ranks(run, wanted) if devices is None or each.device in devices)


def _of_ranks(run: RunData, wanted: list[int]) -> Iterator[Finding]:
    levels = imbalance.rank_levels(run) if len(wanted) > 1 else None
    if levels is not None:
        yield from imbalance.imbalance(levels)
    read = imbalance.worth_reading(wanted, levels)
    for rank in wanted:
        notes = run.notes(rank)
        yield from crashes.out_of_memory(run, rank, notes)
        yield from crashes.killed(run, rank, with_steps=rank in read)
        yield from leaks.held(rank, notes)
        if rank in read:
            yield from _over_time(run, rank, notes)


def _over_time(run: RunData, rank: int, notes: list[Note]) -> Iterator[Finding]:
    found: dict[object, Finding] = {}
    every = list(series_of(run, rank, notes))
    last_fits = sorted({series.fit for series in every})[-_LAST_FITS:]
    for series in every:
        for detect in (*_LEAKS, *_OTHERS) if series.fit in last_fits else _LEAKS:
            for each in detect(series):
                # Fits of one model repeat each other, so the largest stands for all.
                key = (each.kind, each.subject, each.device)
                found[key] = max(found.get(key, each), each, key=lambda one: one.size_bytes or 0)
    yield from found.values()
