"""Follows one variable from survey to survey, and judges it: a leak, an accumulation, bounded, or nothing."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from memcallbacks.events.decoder import StorageRow
from memcallbacks.options import Stage
from memcallbacks.store.notes import Form, Holder, Verdict
from memcallbacks.units import KIB, MIB
from memcallbacks.watchers.leaks.walk import Holding

_RISES = {"container": 3, "graph": 3, "tensor": 5, "cycle": 2}
_CONCATENATIONS = ("aten::cat", "aten::concat", "aten::concatenate", "aten::vstack", "aten::hstack")
_FEWEST_STEPS = 4
_PLAIN_CHAIN = 16  # a graph of this many steps needs no second look
_AMOUNTS = ("tensors", "graphs", "tensor_bytes", "host_bytes")


class Moment(NamedTuple):
    """When a survey was taken, and the levels then. A pass is one stretch of a stage's steps."""

    step: int
    epoch: int
    steps: Counter[Stage]
    passes: Counter[Stage]
    allocated: int | None
    rss: int | None
    devices: frozenset[str]  # those that `allocated` is the sum over


class Point(NamedTuple):
    moment: Moment
    holding: Holding


class Trend:
    def __init__(self, point: Point, *, is_new: bool) -> None:
        self.word: Holder | None = None  # the verdict so far
        self.origin: StorageRow | None = None
        self._clearings = self._longest = 0
        self._begin(point)
        self._is_fresh = is_new and (point.holding.form != "tensor" or point.holding.graphs > 0)

    def _begin(self, point: Point) -> None:
        self.first = self.risen = self.last = point
        self.rises = 0
        self.is_there = True
        self._is_fresh = False
        self._stages: set[Stage] | None = None  # those that ran whenever it rose
        self._level_rates: deque[tuple[float, float]] = deque(maxlen=5)
        self.origin = point.holding.origin or self.origin

    @property
    def form(self) -> Form:
        return self.last.holding.form

    @property
    def stage(self) -> Stage | None:
        return next(iter(self._stages)) if self._stages and len(self._stages) == 1 else None

    def _clock(self, moment: Moment) -> int:
        return moment.steps[self.stage] if self.stage else moment.steps.total()

    @property
    def steps(self) -> int:
        """Those over which it has grown."""
        return self._clock(self.risen.moment) - self._clock(self.first.moment)

    @property
    def span(self) -> int:
        """The same, with the steps of other stages."""
        return self.risen.moment.step - self.first.moment.step

    @property
    def steps_to_next_look(self) -> int:
        return max(self.steps // 4, 1)

    @property
    def outlived_an_epoch(self) -> bool:
        return self.risen.moment.epoch > self.first.moment.epoch

    @property
    def is_open(self) -> bool:
        """Whether another look soon would help."""
        if self.word and (self.word.verdict == "bounded" or self._clearings or self.form == "cycle"):
            return False
        if self.form == "tensor":
            return self.rises >= 2 and not self._clearings and not self._has_stalled()
        if not self.is_there or not self.rises:
            return self._is_fresh and self._clearings < 3
        return (
            not self._has_stalled()
            and self._clearings < 3
            and (not self.steps or self._matters(self._measured()))
        )

    def follow(self, point: Point) -> None:
        now, before = point.holding, self.last.holding
        if now.is_cut and before.form == "graph":  # it grows on at its pace for as long as it is renewed
            steps = self._clock(point.moment) - self._clock(self.last.moment)
            gain = steps * (self._rate("extent") or 1) * (now.identity != before.identity)
            now.extent = now.graphs = before.extent + round(gain)
        if not self.is_there or not _continues(before, now):
            slides = now.form == "container" and now.extent >= before.extent and not self._clearings
            if self.is_there and (now.form == before.form or before.form == "graph"):
                self.end(point.moment, is_queue=slides and self._has_slid(point))
            was_fresh = self._is_fresh or now.form == "graph"
            self._begin(point)
            self._is_fresh = was_fresh and now.form != "tensor"
            return
        ran = set(point.moment.steps - self.last.moment.steps)
        if now.extent > self.risen.holding.extent:
            self._rise(point, ran)
        elif self._stages and self._stages - ran:
            self._stages -= ran
        self.last, self.origin = point, now.origin or self.origin
        self._is_fresh &= not ran
        self._judge()

    def _has_slid(self, point: Point) -> bool:
        """A list that was emptied since the last look has only what it gained since. A queue has more."""
        refilled = self._rate("extent") * (self._clock(point.moment) - self._clock(self.last.moment))
        return point.holding.extent > refilled

    def _rise(self, point: Point, ran: set[Stage]) -> None:
        if not self.rises and self.last is not self.first:
            self.first = point  # it began at some time since the last look, so rates count from now
        if ran:
            self._stages = ran if self._stages is None else self._stages & ran
        then, now = self.risen.moment, point.moment
        if steps := self._clock(now) - self._clock(then):
            self._level_rates.append(
                (_gain(then.allocated, now.allocated) / steps, _gain(then.rss, now.rss) / steps)
            )
        self.rises, self.risen = self.rises + 1, point

    def end(self, moment: Moment, *, is_queue: bool = False, at_epoch_end: bool = False) -> None:
        """It let go of what it held."""
        if (
            self.form != "cycle"
            and self.rises >= _RISES[self.form] - 1
            and self._matters(word := self._measured())
        ):
            more = self._clock(moment) - self._clock(self.risen.moment)
            if at_epoch_end and more <= self.steps_to_next_look:  # it grew on from the last look until now
                grown = {name: getattr(word, name) + round(more * self._rate(name)) for name in _AMOUNTS}
                word = replace(word, **grown)
            self._settle(replace(word, verdict="bounded" if is_queue else "accumulation"))
        self._is_fresh = self.rises > 0 and not is_queue
        self._clearings += 1
        self._longest = max(self._longest, self._clock(moment) - self._clock(self.first.moment))
        self.is_there = False

    def conclude(self) -> None:
        """The fit is over, so there will be no further look."""
        holding = self.last.holding
        if self.form == "graph" and holding.graphs >= _PLAIN_CHAIN and not self.word and not self._clearings:
            self.word = replace(self._measured(), verdict="leak", graphs_per_step=1)

    def _settle(self, word: Holder) -> None:
        """Of several accumulations, or heaps of garbage, the largest counts."""
        old = self.word
        is_repeat = old and old.verdict == word.verdict and (word.verdict != "leak" or self.form == "cycle")
        if not (old and is_repeat and _held(old) > _held(word)):
            self.word = word

    def _judge(self) -> None:
        if self.rises < _RISES[self.form]:
            return
        if not self._matters(word := self._measured()):
            if self.form != "cycle" and self.word and self.word.is_leak:  # a trace, or time, has shown better
                self._settle(replace(word, verdict="bounded"))
            return
        if self.form == "cycle":
            return self._settle(replace(word, verdict="leak"))
        if self.steps < _FEWEST_STEPS or (self.form == "tensor" and self._clearings and not self.word):
            return
        if self._clearings and self.steps <= 2 * self._longest:
            verdict: Verdict = self.word.verdict if self.word else "accumulation"
        elif self.last.holding.is_bounded or self._has_stalled():
            verdict = "bounded"
        else:
            verdict = "accumulation" if self._is_one_evaluation() else "leak"
        self._settle(replace(word, verdict=verdict))

    def _is_one_evaluation(self) -> bool:
        """Gathering the outputs of one pass is what evaluation code does."""
        if self.stage in (None, "train"):
            return False
        passes = self.risen.moment.passes
        is_only_job = len(passes) == 1 and self.stage != "predict"
        return passes[self.stage] == self.first.moment.passes[self.stage] and not is_only_job

    def _has_stalled(self) -> bool:
        gains = self.rises if self.form == "tensor" else self.risen.holding.extent - self.first.holding.extent
        idle = self._clock(self.last.moment) - self._clock(self.risen.moment)
        return gains > 0 and idle > max(2 * self.steps / gains, 2)

    def _matters(self, word: Holder) -> bool:
        """A number a step, even as a tensor, is a log."""
        if self.form == "cycle":
            return word.tensor_bytes >= 64 * KIB and word.tensor_bytes_per_step > 64
        if self.form == "tensor" and not self._is_concatenated():
            return False
        has_tensors = word.tensor_bytes_per_step > 64 or (
            word.tensors >= 10_000 and word.tensors_per_step > 0
        )
        has_host = word.host_bytes_per_step >= 4 * KIB and (
            word.host_bytes >= MIB or self.steps < _FEWEST_STEPS
        )
        return (has_tensors and not self._is_borrowed()) or has_host or word.graphs_per_step > 0

    def _is_borrowed(self) -> bool:
        """A list of tensors that were there before, such as a dataset's, takes no memory."""
        (then, first), (now, holding) = self.first, self.risen
        if self.origin or holding.is_foreign or holding.device not in now.devices & then.devices:
            return False
        return _gain(then.allocated, now.allocated) < (holding.tensor_bytes - first.tensor_bytes) / 4

    def _is_concatenated(self) -> bool:
        """Batches that are sorted by size make variables grow as well, so it takes more than growth."""
        made_so = self.origin.op in _CONCATENATIONS if self.origin else "." in self.last.holding.name
        return made_so and self.risen.holding.extent >= 2 * self.first.holding.extent

    def _rate(self, amount: str) -> float:
        gain = getattr(self.risen.holding, amount) - getattr(self.first.holding, amount)
        return max(gain / self.steps, 0) if self.steps else 0

    def _measured(self) -> Holder:
        (moment, holding), origin = self.risen, self.origin
        per_step = (holding.extent - self.first.holding.extent) / max(self.span, 1)
        began = moment.step + 1 - holding.extent / per_step if per_step else moment.step + 1 - holding.graphs
        amounts = {name: round(getattr(holding, name)) for name in _AMOUNTS}
        rates = {f"{name}_per_step": self._rate(name) for name in _AMOUNTS}
        allocated, rss = (_steady(pair[side] for pair in self._level_rates) for side in (0, 1))
        # What a graph has saved for a backward pass that never came shows only in the device's level.
        saved = allocated - rates["tensor_bytes_per_step"] if rates["graphs_per_step"] else 0
        return Holder(
            holder=holding.name,
            scope=holding.scope,
            form=holding.form,
            stage=self.stage,
            first_step=max(round(began), moment.step + 1 - moment.steps.total()),
            device=holding.device,
            view_bytes=holding.view_bytes,
            storage_bytes=holding.storage_bytes,
            is_metric=holding.is_metric,
            source=origin and origin.source,
            module=origin and origin.module,
            saved_bytes_per_step=max(saved, 0),
            rss_per_step=rss,
            **amounts,  # type: ignore[arg-type]
            **rates,  # type: ignore[arg-type]
        )


def _held(word: Holder) -> tuple[int, int]:
    return word.tensor_bytes + word.host_bytes, word.graphs


def _gain(before: int | None, now: int | None) -> int:
    return 0 if before is None or now is None else now - before


def _steady(rates: Iterable[float]) -> float:
    """A low one of some rates, as batches of changing size move the levels both ways."""
    ordered = sorted(rates)
    return max(ordered[len(ordered) // 4], 0) if ordered else 0


def _continues(before: Holding, now: Holding) -> bool:
    """Whether it still has all that it had."""
    if now.form != before.form:
        return False
    if now.form == "graph" or now.extent < before.extent:
        return now.extent >= before.extent
    if now.form == "container" and before.oldest is not None:
        return before.oldest() is not None
    return now.identity == before.identity
