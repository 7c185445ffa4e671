"""The metrics that trainers log, in MiB, from the rows of `steps()` and `epochs()`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from memcallbacks.store.schema import EpochRow, StepRow
from memcallbacks.units import MIB

Metrics = dict[str, float]

_OF_STEP = {"peak_mib": "peak_bytes", "allocated_mib": "allocated_bytes", "reserved_mib": "reserved_bytes"}
_OF_EPOCH = {"epoch_peak_mib": "peak_bytes", "epoch_delta_mib": "delta_bytes"}


def step_metrics(rows: list[StepRow]) -> Metrics:
    return _metrics(rows, _OF_STEP) | _metrics(rows[:1], {"rss_mib": "rss_bytes"})


def epoch_metrics(rows: list[EpochRow]) -> Metrics:
    heap = {"epoch_heap_used_mib": "heap_used_bytes", "epoch_heap_peak_mib": "heap_peak_bytes"}
    return _metrics(rows, _OF_EPOCH) | _metrics(rows[:1], heap)


def _metrics(rows: Sequence[Mapping[str, Any]], columns: dict[str, str]) -> Metrics:
    """One stage's rows. The plain key holds the highest device; with several, each also gets its own."""
    metrics: Metrics = {}
    for row in rows:
        for name, column in columns.items():
            if row[column] is not None:
                key, value = f"memory/{row['stage']}/{name}", row[column] / MIB
                metrics[key] = max(value, metrics.get(key, value))
                if len(rows) > 1:
                    metrics[f"memory/{row['stage']}/{row['device'].replace(':', '')}/{name}"] = value
    return metrics


class Unlogged:
    """Step metrics that wait for the logger's next turn. Peaks keep their highest, so no spike is skipped."""

    def __init__(self) -> None:
        self._by_stage: dict[str, Metrics] = defaultdict(dict)

    def add(self, stage: str, metrics: Metrics) -> None:
        waiting = self._by_stage[stage]
        for key, value in metrics.items():
            waiting[key] = max(value, waiting.get(key, value)) if key.endswith("peak_mib") else value

    def take(self, stage: str) -> Metrics:
        return self._by_stage.pop(stage, {})
