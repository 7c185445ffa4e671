"""Decides when to survey the user's variables, stores what grows, and warns while there is time to act.

A graph that leaks moves no counter, so small surveys come whatever the counters say, further and further apart. A
counter that keeps rising calls for a deep one, and a variable that has grown is looked at again soon.
"""

import linecache
import re
from collections import Counter
from dataclasses import asdict, replace

from memcallbacks.analysis.holders import Holder, outlook
from memcallbacks.capture.diagnosis.graphs import StepMarks
from memcallbacks.capture.diagnosis.host import host_room
from memcallbacks.capture.diagnosis.survey import CYCLE, Survey
from memcallbacks.capture.diagnosis.trends import Moment, Point, Trend
from memcallbacks.capture.watchers import Fit, Watcher
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.schema import Row
from memcallbacks.units import KIB, MIB, format_bytes

_FIRST_LOOKS, _THEN_EVERY = frozenset({1, 2, 4, 8, 16, 64, 256}), 1024  # in steps of one stage
_SMALL, _DEEP = 1000, 40_000  # objects that a survey visits, at a few microseconds each
_FREE_WORK, _WORK_PER_STEP = 300_000, 10  # what all surveys for cause may visit
_WARN_AFTER = 32  # steps of growth
_URGENT = 10  # memory would be full before this many times as many steps again


class _Climb:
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
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._rows: list[Row] = []
        self._steps: Counter[str] = Counter()
        self._passes: Counter[str] = Counter()
        self._count = self._work = 0
        self._pass: tuple[str, int] | None = None
        self._marks_epochs = False
        self._marks = StepMarks()
        self._tensors, self._rss = _Climb(1), _Climb(MIB)
        self._climbed_from: tuple[int, int] | None = None
        self._trends: dict[tuple[str, str], Trend] = {}
        self._noted: dict[tuple[str, str], Holder] = {}
        self._sources: dict[tuple[str, str], str | None] = {}  # of those that a trace was asked for
        self._next_look: int | None = None
        self._is_deep = self._has_warned = self._wants_origin = False

    def epoch_began(self) -> None:
        self._marks_epochs = True

    def step_ended(self, rows: list[Row], decoded: Decoded | None) -> None:
        if not rows:
            return
        self._rows, row = rows, rows[0]
        stage = "val" if row["stage"] == "sanity" else row["stage"]
        self._count += 1
        self._steps[stage] = count = self._steps[stage] + 1
        if opens_pass := self._pass != (stage, row["epoch"]):
            self._pass = (stage, row["epoch"])
            self._passes[stage] += 1
        self._marks.end_step()

        is_routine = count in _FIRST_LOOKS or count % _THEN_EVERY == 0
        tensors_climb = self._tensors.is_due(stage, self._allocated())
        climbs = self._rss.is_due(stage, None if decoded else row["rss_bytes"]) or tensors_climb
        is_due = self._next_look is not None and (opens_pass or self._count >= self._next_look)
        if (climbs or is_due or (decoded and self._wants_origin)) and self._can_afford():
            self._is_deep |= climbs
            self._survey(decoded, tensors_climb=tensors_climb)
        elif is_routine:
            self._survey(decoded)
        if is_routine:  # an old high must not hide a new climb for ever
            self._tensors.highs[stage] = self._allocated() or 0

    def epoch_ended(self, rows: list[Row]) -> None:
        if self._next_look is not None and self._can_afford():
            self._survey(None, at_epoch_end=True)

    def close(self) -> None:
        if self._count > 3:
            self._survey(None, at_epoch_end=True, is_last=True)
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

    def _survey(
        self,
        decoded: Decoded | None,
        *,
        tensors_climb: bool = False,
        at_epoch_end: bool = False,
        is_last: bool = False,
    ) -> None:
        trends = self._trends.values()
        is_explained = any(trend.word and trend.word.tensor_bytes_per_step for trend in trends)
        survey = Survey(
            self._fit.subjects.named_modules(),
            _DEEP if self._is_deep else _SMALL,
            self._marks,
            decoded.survivors if decoded else {},
            with_garbage=(tensors_climb and not is_explained) or any(t.form == "cycle" for t in trends),
        )
        self._work += survey.work
        self._follow(survey, at_epoch_end, is_last)
        for key, trend in self._trends.items():
            if is_last:
                trend.conclude()
            if trend.word and not self._is_part_of_a_leak(trend):
                self._report(key, trend, trend.word, decoded, is_last)
        if tensors_climb and not is_explained:
            self._warn_of_unheld()
        self._plan(is_last)

    def _follow(self, survey: Survey, at_epoch_end: bool, is_last: bool) -> None:
        row = self._rows[0]
        moment = Moment(
            row["step"],
            row["epoch"],
            self._steps.copy(),
            self._passes.copy(),
            self._allocated(),
            row["rss_bytes"],
            frozenset(each["device"] for each in self._rows if each["allocated_bytes"] is not None),
        )
        for key, trend in list(self._trends.items()):
            if key in survey.holdings or (key[1] == CYCLE and CYCLE not in survey.scopes):
                continue
            oldest = trend.last.holding.oldest
            is_alive = trend.form == "container" and oldest is not None and oldest() is not None
            # A training function that has returned takes its leak with it, but it was a leak all the same.
            has_returned = is_last and key[1] not in survey.scopes and trend.stage in (None, "train")
            if trend.is_there and not is_alive and not has_returned:
                trend.end(moment, at_epoch_end=at_epoch_end)
            if not trend.word and (is_alive or not trend.is_open):
                del self._trends[key]
        for key, holding in survey.holdings.items():
            if key in self._trends:
                self._trends[key].follow(Point(moment, holding))
            else:
                self._trends[key] = Trend(Point(moment, holding), is_new=self._count > 2)

    def _is_part_of_a_leak(self, trend: Trend) -> bool:
        holding = trend.last.holding.parent
        while holding:
            outer = self._trends.get((holding.name, holding.scope))
            if outer and outer.word and outer.word.is_leak:
                return True
            holding = holding.parent
        return False

    def _report(
        self, key: tuple[str, str], trend: Trend, word: Holder, decoded: Decoded | None, is_last: bool
    ) -> None:
        if decoded and not trend.origin and word.form == "graph":
            self._sources[key] = _line_that_names(word.holder, decoded)
        source = (trend.origin and trend.origin.source) or self._sources.get(key)
        word = replace(word, fit=self._fit.number, source=source, module=trend.origin and trend.origin.module)
        word = replace(word, saved_bytes_per_step=self._saved_rate(trend, word))
        if word != self._noted.get(key):
            self._noted[key] = word
            self._fit.writer.note("holder", **asdict(self._with_outlook(word)))
        if word.is_leak and not self._has_warned:
            word = self._with_outlook(word)
            is_urgent = word.steps_left is not None and word.steps_left < _URGENT * trend.steps
            if is_last or is_urgent or self._is_sure(trend) or word.form == "cycle":
                self._warn(f"{word.message()} {word.advice()}")

    def _saved_rate(self, trend: Trend, word: Holder) -> float:
        """The level's rise is put down to a variable's graphs only as far as no other variable explains it."""
        others = (other.word for other in self._trends.values() if other is not trend and other.word)
        rate = word.saved_bytes_per_step - sum(other.tensor_bytes_per_step for other in others)
        return rate if rate >= 4 * KIB else 0

    def _is_sure(self, trend: Trend) -> bool:
        """Until an epoch has ended, its end may yet clear the variable."""
        return trend.span >= _WARN_AFTER and (trend.outlived_an_epoch or not self._marks_epochs)

    def _warn(self, message: str) -> None:
        self._has_warned = True
        self._fit.say("leak", f"memory is leaking: {message}")

    def _with_outlook(self, word: Holder) -> Holder:
        if not word.is_leak or word.form == "cycle":
            return word
        on_device = word.tensor_bytes_per_step + word.saved_bytes_per_step
        on_host = word.rss_per_step if word.graphs_per_step else word.host_bytes_per_step
        rates = {"cpu": on_host}
        rates[word.device or "cpu"] = max(on_device, rates.get(word.device or "cpu", 0))
        left = [(room / rate, name) for name, rate in rates.items() if rate and (room := self._room(name))]
        steps_left, place = min(left, default=(None, None))
        return replace(word, steps_left=None if steps_left is None else round(steps_left), fills=place)

    def _room(self, device: str) -> int | None:
        if device == "cpu":
            return host_room()
        for row in self._rows:
            if row["device"] == device and row.get("device_total_bytes") and row["peak_bytes"]:
                elsewhere = max((row.get("device_used_bytes") or 0) - (row["reserved_bytes"] or 0), 0)
                return max(row["device_total_bytes"] - elsewhere - row["peak_bytes"], 1)
        return None

    def _warn_of_unheld(self) -> None:
        """Tensor memory climbs and no variable explains it: worth a trace, and a warning once it is urgent."""
        level, row = self._allocated() or 0, self._rows[-1]
        if self._climbed_from is None or level <= self._climbed_from[1]:
            self._climbed_from = (self._count, level)
            return
        steps, size = self._count - self._climbed_from[0], level - self._climbed_from[1]
        if size < MIB or any(trend.word or trend.is_open for trend in self._trends.values()):
            return
        self._fit.schedule.request(1, row["step"])
        room = self._room(row["device"])
        if room and room < _URGENT * size and steps >= _WARN_AFTER and not self._has_warned:
            growth = f"tensors have grown by {format_bytes(size)} in {steps:,} steps."
            self._warn(f"{growth}{outlook(room / size * steps, row['device'])} See `results.findings()`.")

    def _plan(self, is_last: bool) -> None:
        watched = {key: trend for key, trend in self._trends.items() if trend.is_open}
        undecided = [trend for trend in watched.values() if not (trend.word and self._is_sure(trend))]
        self._next_look = min((self._count + trend.steps_to_next_look for trend in undecided), default=None)
        self._is_deep &= bool(watched)
        unplaced = [
            key
            for key, trend in self._trends.items()
            if trend.word
            and trend.word.is_leak
            and trend.word.tensors
            and not trend.origin
            and key not in self._sources
        ]
        self._wants_origin = (
            bool(unplaced) and not is_last and self._fit.schedule.request(1, self._rows[0]["step"])
        )
        self._sources.update(dict.fromkeys(unplaced))


def _line_that_names(holder: str, decoded: Decoded) -> str | None:
    """`total += loss` makes no new storage, so its line is known only as one that ran an op and names `total`."""
    words = re.findall(r"[^\W\d]\w*", holder)[-1:]
    for source in dict.fromkeys(row.source for row in reversed(decoded.ops) if row.source):
        path, _, line = source.rpartition(":")
        if set(words) & set(re.findall(r"\w+", linecache.getline(path, int(line)))):
            return source
    return None
