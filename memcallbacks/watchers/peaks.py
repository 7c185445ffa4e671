"""Asks for a trace when an untraced step peaks clearly higher than any traced one."""

from collections import defaultdict
from dataclasses import dataclass

from memcallbacks.events.decoder import Decoded
from memcallbacks.store.schema import StepRow
from memcallbacks.units import MIB
from memcallbacks.watchers.base import Fit, Watcher

_TRIES = 4  # for one height: the largest of random batches cannot be foreseen


def _clearly_above(peak: int) -> float:
    return max(1.1 * peak, peak + MIB)


@dataclass
class _PeakSearch:
    """The search for the highest step of one stage on one device. It counts that stage's steps."""

    count: int = 0
    bar: float = 0  # a peak above it calls for a trace
    last_peak: int = 0
    tries: int = 0
    last_high: int | None = None
    due: int | None = None

    def wants_next(self, peak: int, traced: bool) -> bool:
        """Whether to trace the next step: right after a new high, which may stay, or when it is due again."""
        self.count += 1
        if peak > self.bar and (traced or self.tries >= _TRIES):
            self.bar, self.tries, self.last_high, self.due = _clearly_above(peak), 0, None, None
        elif peak > self.bar and peak > _clearly_above(self.last_peak):  # a leak creeps over any bar
            self.due = self.count + (self.count - self.last_high if self.last_high else 1)
            self.last_high = self.count
        self.last_peak = peak
        if is_due := self.due == self.count + 1:
            self.tries += 1
        return is_due


class PeakWatcher(Watcher):
    """Keeps a search for each stage and device."""

    def __init__(self, fit: Fit) -> None:
        self._schedule = fit.schedule
        self._searches: dict[tuple[str, str], _PeakSearch] = defaultdict(_PeakSearch)

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        is_wanted = False
        for row in rows:
            search = self._searches[row["stage"], row["device"]]
            is_wanted |= search.wants_next(row["peak_bytes"] or 0, decoded is not None)
        if is_wanted:
            self._schedule.request(1, rows[0]["step"])
