"""How often a variable gains, whether it keeps its pace, and when it began."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from memcallbacks.options import Stage
from memcallbacks.watchers.leaks.clock import Moment, WalkTime
from memcallbacks.watchers.leaks.walk import VariableSize

_FEW_GAINS = 8  # these show a rhythm only if they are evenly spaced


class Point(NamedTuple):
    """A variable's size at one walk."""

    time: WalkTime
    held: VariableSize


class Rhythm:
    """The pace of the `points` at which a variable had grown, in epochs or else in steps of its stage.

    A gain is what it gets at one time: an item, or all the outputs of an epoch. `rested` has the stages in
    which steps were seen to add nothing.
    """

    def __init__(self, points: Sequence[Point], stage: Stage | None, rested: set[Stage]) -> None:
        self._points = points
        first, last = points[0], points[-1]
        self._items = last.held.extent - first.held.extent
        epochs = last.time.epochs_done - first.time.epochs_done
        self.is_by_epoch = (
            epochs >= 2
            and (bool(rested) or self._items <= epochs)
            and all(a.time.epochs_done < b.time.epochs_done for a, b in pairwise(points))
        )
        is_once_a_pass = stage and 0 < self._items <= last.time.passes[stage] - first.time.passes[stage]
        self.stage = None if self.is_by_epoch or (is_once_a_pass and stage != "train") else stage
        self.steps = last.time.count(self.stage) - first.time.count(self.stage)
        if self.is_by_epoch:  # an epoch's end stands for the first step of the next
            self.steps += (last.time.position is None) - (first.time.position is None)
        self.length = epochs if self.is_by_epoch else self.steps
        self.gains = min(self._items, self.length)
        if self.gains and (self.stage in rested if self.stage else rested):
            smallest = min(b.held.extent - a.held.extent for a, b in pairwise(points))
            self.gains = min(round(self._items / smallest), self.length)

    def at(self, time: WalkTime) -> int:
        """A time in this rhythm's unit."""
        return time.epochs_done if self.is_by_epoch else time.count(self.stage)

    @property
    def period(self) -> float:
        return self.length / self.gains if self.gains else 1

    @property
    def is_slow(self) -> bool:
        return self.is_by_epoch or self.period >= _FEW_GAINS

    @property
    def is_erratic(self) -> bool:
        """Whether a few gains came at odd times, as the keys of a cache do."""
        if self.gains >= _FEW_GAINS or self.is_by_epoch:
            return False
        waits = [
            (self.at(b.time) - self.at(a.time)) / (b.held.extent - a.held.extent)
            for a, b in pairwise(self._points)
        ]
        return self.period > 1.5 and max(waits) > 2 * min(waits)

    def late_share(self, now: WalkTime) -> float:
        """What the second half of its life gained, as a share of the first half's."""
        times = [self.at(point.time) for point in self._points]
        extents = [point.held.extent for point in self._points]
        end = max(times[-1], self.at(now) - self.period)
        middle = float(np.interp((times[0] + end) / 2, times, extents))
        return (extents[-1] - middle) / (middle - extents[0]) if middle > extents[0] else 1

    def began(self, earlier: Point | None) -> Moment | None:
        """When the first gain came. `earlier` is the first sight of a size that it had rested at."""
        first, now = self._points[0], self._points[-1].time
        start = self._start(first.held.extent - (earlier.held.extent if earlier else 0))
        if earlier and self.at(earlier.time) >= start - 1.25 * self.period:  # that was a gain like the others
            start = self._start(first.held.extent)
        if not self.is_by_epoch:
            return now.nth_step(self.stage, max(start, 1))
        moment = now.start_of(start)
        positions = [time.position or 0 for time, _ in self._points if time.epoch == self.at(time)]
        if moment and len(positions) >= len(self._points) - 1 and (position := min(positions)) > 1:
            return moment._replace(step=moment.step + position)  # it gains at some batch of each epoch
        is_after_a_step = moment and moment.step > now.step + 1 - now.count(None)
        return Moment(moment.step - 1, start - 1) if moment and is_after_a_step else moment

    def _start(self, items: int) -> int:
        """When the first of so many items came, which it had at its first point. The early pace counts."""
        first, *later = self._points
        enough = (point for point in later[2:] if point.held.extent - first.held.extent >= items)
        early = next(enough, self._points[-1])
        gained, took = early.held.extent - first.held.extent, self.at(early.time) - self.at(first.time)
        age = items * took / gained if gained and took else items
        return self.at(first.time) - max(round(age - self.period), 0)
