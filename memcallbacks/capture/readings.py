"""Readings of memory, and how they add up over a stretch of time."""

import time
from math import inf
from typing import NamedTuple, Protocol

from memcallbacks.events.callers import Caller
from memcallbacks.events.model import Site

PROCESS = "process"

Key = tuple[str, str]  # a device or PROCESS, and a quantity such as "allocated" or "rss"


class PeakSite(NamedTuple):
    """Where a level rose to its peak, and whose work that was."""

    site: Site = Site()
    caller: Caller = Caller()


class Reading(NamedTuple):
    """A level now, and its peak since the last reading. A peak that is not `exact` is a lower bound.

    `site` is where the level rose to its peak, if it did and that is known.
    """

    level: int | None
    peak: int | None = None
    exact: bool = True
    site: PeakSite | None = None


UNKNOWN = Reading(None, None, False)

Sample = dict[Key, Reading]


class Meter(Protocol):
    """A source of readings, such as the kernel or an allocator."""

    def read(self) -> Sample:
        """Read every quantity, and begin its next interval."""

    def close(self) -> None: ...


class HighWater:
    """Turns a counter that only remembers its highest value, its mark, into the peak of each interval."""

    def __init__(self) -> None:
        self.level = 0
        self.mark: int | None = 0  # whoever resets the counter sets this to what it then holds, or to less
        self._least = 0  # the interval's peak lies between these two
        self._most: float = 0

    def see(self, level: int, mark: int | None) -> None:
        """Take in the counter as it is now. The mark is None if it keeps none."""
        if mark is None or mark < (self.mark or 0):  # a mark that fell was reset, and we missed what it held
            self._most = inf
        self._least = max(self._least, level, 0 if mark == self.mark else mark or 0)
        self._most = max(self._most, mark or 0)
        self.level, self.mark = level, mark

    def reading(self) -> Reading:
        """What was seen since the last reading, which ends that interval."""
        reading = Reading(self.level, self._least, self._least >= self._most)
        self._least = self._most = self.level
        return reading


class Interval:
    """A step, an epoch, a region or a gap between steps: the samples at its ends, and the peaks between."""

    def __init__(self, start: Sample) -> None:
        self.first = self.last = start
        self.peaks: dict[Key, int] = {}
        self.peak_steps: dict[Key, int] = {}
        self.sites: dict[Key, PeakSite | None] = {}
        self.inexact: set[Key] = set()
        self.time_s = time.time()
        self.duration_s: float | None = None

    def absorb(self, sample: Sample, step: int) -> None:
        self.last = sample
        peaks = self.peaks
        for key, (_, peak, exact, site) in sample.items():
            if peak is not None and peak > peaks.get(key, -1):
                peaks[key], self.peak_steps[key], self.sites[key] = peak, step, site
            if not exact:
                self.inexact.add(key)

    def start(self, key: Key) -> int | None:
        return self.first.get(key, UNKNOWN).level

    def end(self, key: Key) -> int | None:
        return self.last.get(key, UNKNOWN).level

    def is_exact(self, key: Key) -> bool:
        return key in self.peaks and key not in self.inexact


def difference(later: int | None, earlier: int | None) -> int | None:
    return None if later is None or earlier is None else later - earlier
