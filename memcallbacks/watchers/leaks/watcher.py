"""Decides when to walk the user's variables, and follows each of them from walk to walk.

A graph that leaks moves no counter, so small walks come whatever the counters say, further and further
apart. A counter that keeps rising calls for a deep one, and a variable that has grown is revisited soon.
"""

import linecache
import re
from collections import Counter
from dataclasses import replace

from memcallbacks.events.decoder import Decoded
from memcallbacks.options import Stage
from memcallbacks.store.notes import Growth
from memcallbacks.store.schema import EpochRow, StepRow
from memcallbacks.units import KIB, MIB
from memcallbacks.watchers.base import Fit, Watcher
from memcallbacks.watchers.leaks.alarm import Alarm
from memcallbacks.watchers.leaks.graphs import StepMarks
from memcallbacks.watchers.leaks.trend import Point, Trend, WalkTime
from memcallbacks.watchers.leaks.walk import CYCLE, VariableWalk

_FIRST_WALKS, _THEN_EVERY = frozenset({1, 2, 4, 8, 16, 64, 256}), 1024  # in steps of one stage
_SMALL, _DEEP = 1000, 40_000  # objects that a walk visits, at a few microseconds each
_FREE_WORK, _WORK_PER_STEP = 300_000, 10  # what all walks for cause may visit
_SURE_AFTER = 32  # steps of growth

Key = tuple[str, str]  # a variable's name and scope


class _NewHighs:
    """Counts the new highs of a level, and asks for twice as many each time that it has had enough."""

    def __init__(self, least: int) -> None:
        self.highs: dict[str, int] = {}
        self._least, self._count, self._enough = least, 0, 4

    def is_due(self, stage: str, level: int | None) -> bool:
        if level is None or level < self.highs.setdefault(stage, level) + self._least:
            return False
        self.highs[stage] = level
        self._count += 1
        if self._count < self._enough:
            return False
        self._count, self._enough = 0, min(2 * self._enough, 1024)
        return True


class LeakWatcher(Watcher):
    """Keeps a `Trend` for each variable, and reports the verdicts."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._rows: list[StepRow] = []
        self._steps: Counter[Stage] = Counter()
        self._passes: Counter[Stage] = Counter()
        self._count = self._work = 0
        self._pass: tuple[str, int] | None = None
        self._marks_epochs = False
        self._marks = StepMarks()
        self._tensors, self._rss = _NewHighs(1), _NewHighs(MIB)
        self._climbed_from: tuple[int, int] | None = None
        self._trends: dict[Key, Trend] = {}
        self._alarm = Alarm(fit)
        self._sources: dict[Key, str | None] = {}  # of those that a trace was asked for
        self._next_walk: int | None = None
        self._is_deep = self._wants_origin = False

    def epoch_began(self) -> None:
        self._marks_epochs = True

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        if not rows:
            return
        self._rows, row = rows, rows[0]
        stage: Stage = "val" if row["stage"] == "sanity" else row["stage"]
        self._count += 1
        self._steps[stage] = count = self._steps[stage] + 1
        if opens_pass := self._pass != (stage, row["epoch"]):
            self._pass = (stage, row["epoch"])
            self._passes[stage] += 1
        self._marks.end_step()

        is_routine = count in _FIRST_WALKS or count % _THEN_EVERY == 0
        tensors_climb = self._tensors.is_due(stage, self._allocated())
        climbs = self._rss.is_due(stage, None if decoded else row["rss_bytes"]) or tensors_climb
        is_due = self._next_walk is not None and (opens_pass or self._count >= self._next_walk)
        if (climbs or is_due or (decoded and self._wants_origin)) and self._can_afford():
            self._is_deep |= climbs
            self._walk(decoded, tensors_climb=tensors_climb)
        elif is_routine:
            self._walk(decoded)
        if tensors_climb and not self._is_explained():
            self._follow_unheld()
        if is_routine:  # an old high must not hide a new climb for ever
            self._tensors.highs[stage] = self._allocated() or 0

    def epoch_ended(self, rows: list[EpochRow]) -> None:
        if self._next_walk is not None and self._can_afford():
            self._walk(None, at_epoch_end=True)

    def failed(self, error: BaseException, step: StepRow | None) -> None:
        """Measure the leaks anew, for the report of an out-of-memory error."""
        if (
            any(trend.growth and trend.growth.is_leak for trend in self._trends.values())
            and self._can_afford()
        ):
            self._walk(None)

    def close(self) -> None:
        if self._count > 3:
            self._walk(None, at_epoch_end=True, is_last=True)
        self._trends.clear()

    def _allocated(self) -> int | None:
        total = 0
        for row in self._rows:
            if row["allocated_bytes"] is None:
                return None
            total += row["allocated_bytes"]
        return total

    def _can_afford(self) -> bool:
        return self._work < _FREE_WORK + _WORK_PER_STEP * self._count

    def _is_explained(self) -> bool:
        return any(trend.growth and trend.growth.tensor_bytes_per_step for trend in self._trends.values())

    def _walk(
        self,
        decoded: Decoded | None,
        *,
        tensors_climb: bool = False,
        at_epoch_end: bool = False,
        is_last: bool = False,
    ) -> None:
        has_cycles = any(trend.form == "cycle" for trend in self._trends.values())
        walk = VariableWalk(
            self._fit.tracked.named_modules(),
            _DEEP if self._is_deep else _SMALL,
            self._marks,
            decoded.survivors if decoded else {},
            with_garbage=has_cycles or (tensors_climb and not self._is_explained()),
        )
        self._work += walk.work
        self.used_memory = not is_last
        self._follow(walk, at_epoch_end, is_last)
        for key, trend in self._trends.items():
            if is_last:
                trend.conclude()
            if trend.growth and not self._is_part_of_a_leak(trend):
                self._report(key, trend, trend.growth, decoded, is_last)
        self._plan(is_last)

    def _follow(self, walk: VariableWalk, at_epoch_end: bool, is_last: bool) -> None:
        row = self._rows[0]
        time = WalkTime(
            row["step"],
            row["epoch"],
            self._steps.copy(),
            self._passes.copy(),
            self._allocated(),
            row["rss_bytes"],
            frozenset(each["device"] for each in self._rows if each["allocated_bytes"] is not None),
        )
        for key, trend in list(self._trends.items()):
            if key in walk.sizes or (key[1] == CYCLE and CYCLE not in walk.scopes):
                continue
            oldest = trend.last.held.oldest
            is_alive = trend.form == "container" and oldest is not None and oldest() is not None
            # A training function that has returned takes its leak with it, but it was a leak all the same.
            has_returned = is_last and key[1] not in walk.scopes and time.is_the_job(trend.stage)
            if trend.is_there and not is_alive and not has_returned:
                trend.end(time, at_epoch_end=at_epoch_end)
            if not trend.growth and (is_alive or not trend.is_open):
                del self._trends[key]
        for key, held in walk.sizes.items():
            if key in self._trends:
                self._trends[key].follow(Point(time, held))
            else:
                self._trends[key] = Trend(Point(time, held), is_new=self._count > 2)

    def _is_part_of_a_leak(self, trend: Trend) -> bool:
        held = trend.last.held.parent
        while held:
            outer = self._trends.get((held.name, held.scope))
            if outer and outer.growth and outer.growth.is_leak:
                return True
            held = held.parent
        return False

    def _report(self, key: Key, trend: Trend, growth: Growth, decoded: Decoded | None, is_last: bool) -> None:
        if decoded and not trend.origin and growth.form == "graph":
            self._sources[key] = _line_that_names(growth.holder, decoded)
        # The level's rise is put down to a variable's graphs only as far as no other variable explains it.
        others = (other.growth for other in self._trends.values() if other is not trend and other.growth)
        saved = growth.saved_bytes_per_step - sum(other.tensor_bytes_per_step for other in others)
        growth = replace(
            growth,
            fit=self._fit.number,
            source=(trend.origin and trend.origin.source) or self._sources.get(key),
            module=trend.origin and trend.origin.module,
            saved_bytes_per_step=saved if saved >= 4 * KIB else 0,
        )
        self._alarm.report(growth, self._rows, trend.steps, is_sure=is_last or self._is_sure(trend))

    def _is_sure(self, trend: Trend) -> bool:
        """Whether a verdict is safe to warn of. Until an epoch has ended, its end may clear the variable."""
        return trend.span >= _SURE_AFTER and (trend.outlived_an_epoch or not self._marks_epochs)

    def _follow_unheld(self) -> None:
        """Ask for a trace when tensor memory climbs and no variable explains it."""
        level = self._allocated() or 0
        if self._climbed_from is None or level <= self._climbed_from[1]:
            self._climbed_from = (self._count, level)
            return
        steps, size = self._count - self._climbed_from[0], level - self._climbed_from[1]
        if size >= MIB:
            self._fit.schedule.request(1, self._rows[0]["step"])
            if steps >= _SURE_AFTER:
                self._alarm.report_unheld(size, steps, self._rows)

    def _plan(self, is_last: bool) -> None:
        watched = {key: trend for key, trend in self._trends.items() if trend.is_open}
        undecided = [trend for trend in watched.values() if not (trend.growth and self._is_sure(trend))]
        self._next_walk = min((self._count + trend.steps_to_next_walk for trend in undecided), default=None)
        self._is_deep &= bool(watched)
        growths = {
            key: trend.growth for key, trend in self._trends.items() if trend.growth and not trend.origin
        }
        unplaced = [key for key, g in growths.items() if g.is_leak and g.tensors and key not in self._sources]
        wants_trace = bool(unplaced) and not is_last
        self._wants_origin = wants_trace and self._fit.schedule.request(1, self._rows[0]["step"])
        self._sources.update(dict.fromkeys(unplaced))


def _line_that_names(holder: str, decoded: Decoded) -> str | None:
    """The last line with an op that names the variable. `total += loss` makes no storage to tell it."""
    words = re.findall(r"[^\W\d]\w*", holder)[-1:]
    for source in dict.fromkeys(row.source for row in reversed(decoded.ops) if row.source):
        path, _, line = source.rpartition(":")
        if set(words) & set(re.findall(r"\w+", linecache.getline(path, int(line)))):
            return source
    return None
