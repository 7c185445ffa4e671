"""The metrics that trainers log, in MiB, from the rows of `steps()` and `epochs()`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from memcallbacks.options import Stage
from memcallbacks.run import Run
from memcallbacks.store.schema import EpochRow, StepRow
from memcallbacks.units import MIB

Metrics = dict[str, float]
PREFIX = "memory/"

_OF_STEP = {"peak_mib": "peak_bytes", "allocated_mib": "allocated_bytes", "reserved_mib": "reserved_bytes"}
_OF_EPOCH = {"epoch_peak_mib": "peak_bytes", "epoch_delta_mib": "delta_bytes"}
_OF_HEAP = {"epoch_heap_used_mib": "heap_used_bytes", "epoch_heap_peak_mib": "heap_peak_bytes"}


class MetricLogger(ABC):
    """Sends one fit's metrics to a framework's loggers.

    A step's metrics wait for the loggers' next turn, and a peak keeps its highest, so no spike is lost.
    The x axis stands still outside training, so there all the steps of an epoch make one point.
    """

    def __init__(self) -> None:
        self._pending: dict[Stage, Metrics] = defaultdict(dict)

    @abstractmethod
    def log(self, metrics: Metrics, *, ends_training_epoch: bool = False) -> None: ...

    @abstractmethod
    def publish(self, run: Run) -> None:
        """Send the op timeline and the top ops, at the end of the fit."""

    def offer(self, metrics: Metrics) -> None:  # noqa: B027
        """Show the metrics to the callbacks that monitor one, as soon as they are known."""

    def is_due(self) -> bool:
        """Whether the training step that has just ended is one that the framework logs."""
        return True

    def step_ended(self, rows: list[StepRow]) -> None:
        stage = rows[0]["stage"]
        self.offer(metrics := _metrics(rows, _OF_STEP) | _metrics(rows[:1], {"rss_mib": "rss_bytes"}))
        merge(self._pending[stage], metrics)
        if stage == "train" and self.is_due():
            self.log(self._pending.pop(stage))

    def epoch_ended(self, rows: list[EpochRow]) -> None:
        self.offer(metrics := _metrics(rows, _OF_EPOCH) | _metrics(rows[:1], _OF_HEAP))
        if (stage := rows[0]["stage"]) == "train":
            self.log(metrics, ends_training_epoch=True)
        else:
            self.log(self._pending.pop(stage, {}) | metrics)


def merge(earlier: Metrics, later: Metrics) -> None:
    """Bring `earlier` up to date. A peak keeps its highest."""
    for key, value in later.items():
        earlier[key] = max(value, earlier.get(key, value)) if key.endswith("peak_mib") else value


def _metrics(rows: Sequence[Mapping[str, Any]], columns: dict[str, str]) -> Metrics:
    """One stage's rows. The plain key holds the highest device; with several, each also gets its own."""
    metrics: Metrics = {}
    for row in rows:
        for name, column in columns.items():
            if row[column] is not None:
                key, value = f"{PREFIX}{row['stage']}/{name}", row[column] / MIB
                metrics[key] = max(value, metrics.get(key, value))
                if len(rows) > 1:
                    metrics[f"{PREFIX}{row['stage']}/{row['device'].replace(':', '')}/{name}"] = value
    return metrics
