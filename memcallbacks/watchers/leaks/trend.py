"""Follows one variable from walk to walk, and judges it: a leak, an accumulation, bounded, or nothing."""

from dataclasses import replace

from memcallbacks.store.notes import Growth, Verdict
from memcallbacks.units import KIB, MIB
from memcallbacks.watchers.leaks.clock import WalkTime
from memcallbacks.watchers.leaks.life import AMOUNTS, Life
from memcallbacks.watchers.leaks.rhythm import Point
from memcallbacks.watchers.leaks.walk import VariableSize

_RISES = {"container": 3, "graph": 3, "tensor": 5, "cycle": 2}
_FEWEST_STEPS = 4
_PLAIN_CHAIN = 16  # a graph of this many steps needs no second look
_PLAIN_GAINS = 32


class Trend(Life):
    """The history of one variable's size, and the verdict on it.

    After enough rises it is a leak, or bounded if it stalls. Letting go ends its life as an accumulation; a
    later one must last twice as long to be a leak.
    """

    def __init__(self, point: Point, *, is_new: bool) -> None:
        self.growth: Growth | None = None  # the verdict so far
        self._clearings = self._longest = 0
        self._begin(point)
        self.is_there = True
        self._is_fresh = is_new and (point.held.form != "tensor" or point.held.graphs > 0)

    @property
    def steps_to_next_walk(self) -> int:
        return max(self.steps // 4, 1)

    @property
    def outlived_an_epoch(self) -> bool:
        return self.risen.time.epoch > self.first.time.epoch

    @property
    def is_plain(self) -> bool:
        """Whether it has gained so often, and so steadily, that it is no cache that fills."""
        gains = self.span / max(self.steps, 1) * self.rhythm.gains if self.stage else self.rhythm.gains
        return gains >= _PLAIN_GAINS and not self._slows_to(0.8)

    @property
    def is_open(self) -> bool:
        """Whether another walk soon would help to judge it."""
        if self.growth and (self.growth.verdict == "bounded" or self._clearings or self.form == "cycle"):
            return False
        idle = self._clock(self.last.time) - self._clock(self.risen.time)
        is_resting = self.rhythm.is_slow or self._has_stalled() or (idle > 2 and not self.rhythm.gains)
        if self.form == "tensor":
            return self.rises >= 2 and not self._clearings and not is_resting
        if not self.is_there or not self.rises:
            return self._is_fresh and self._clearings < 3
        may_grow = not is_resting and self._clearings < 3
        return may_grow and (not self.steps or self._matters(self._measured()))

    @property
    def has_gained(self) -> bool:
        """Whether it is a large container that has grown, or has turned up, and never let go."""
        held = self.last.held
        is_large = self.form == "container" and held.tensor_bytes + held.host_bytes >= 64 * KIB
        return is_large and not self._clearings and (self.rises > 0 or self._is_fresh)

    @property
    def is_awaited(self) -> bool:
        """Whether it has grown by much, and may well do so again after a long rest."""
        if not self.rises or not self.is_there or self._clearings or self.form == "cycle":
            return False
        is_large = self.risen.held.tensor_bytes + self.risen.held.host_bytes >= MIB
        waited = self.last.time.epochs_done - self.risen.time.epochs_done
        return is_large and not self._has_stalled() and (self.rhythm.is_slow or waited < _FEWEST_STEPS)

    def follow(self, point: Point, enlargement: float = 1) -> None:
        """`enlargement` is that of the step's other tensors, which shows that batches have grown."""
        self._enlargement = enlargement
        now, before = point.held, self.last.held
        if now.is_cut and before.form == "graph":  # it grows on at its pace for as long as it is renewed
            steps = self._clock(point.time) - self._clock(self.last.time)
            gain = steps * (self._rate("extent") or 1) * (now.identity != before.identity)
            now.extent = now.graphs = before.extent + round(gain)
        if not self.is_there or not _continues(before, now):
            slides = now.form == "container" and now.extent >= before.extent and not self._clearings
            if self.is_there and (now.form == before.form or before.form == "graph"):
                self.end(point.time, is_queue=slides and self._has_slid(point))
            was_fresh = self._is_fresh or now.form == "graph"
            self._begin(point)
            self.is_there = True
            self._is_fresh = was_fresh and now.form != "tensor"
            return
        self._is_fresh &= point.time.step == self.last.time.step
        self._add(point)
        self._judge()

    def _has_slid(self, point: Point) -> bool:
        """Whether it is a queue, which has more than it could have gained since the last walk."""
        refilled = self._rate("extent") * (self._clock(point.time) - self._clock(self.last.time))
        return point.held.extent > refilled

    def end(self, time: WalkTime, *, is_queue: bool = False, at_epoch_end: bool = False) -> None:
        """End this life, as the variable has let go of what it held."""
        has_risen = self.form != "cycle" and self.rises >= _RISES[self.form] - 1
        if has_risen and self._matters(growth := self._measured()):
            more = self._clock(time) - self._clock(self.risen.time)
            if at_epoch_end and more <= self.steps_to_next_walk:  # it grew on from the last walk until now
                grown = {name: getattr(growth, name) + round(more * self._rate(name)) for name in AMOUNTS}
                growth = replace(growth, **grown)
            self._settle(replace(growth, verdict="bounded" if is_queue else "accumulation"))
        self._is_fresh = self.rises > 0 and not is_queue
        self._clearings += 1
        self._longest = max(self._longest, self._clock(time) - self._clock(self.first.time))
        self.is_there = False

    def conclude(self) -> None:
        """Give the last verdict, as the fit is over."""
        held = self.last.held
        if self.form == "graph" and held.graphs >= _PLAIN_CHAIN and not self.growth and not self._clearings:
            self.growth = replace(self._measured(), verdict="leak", graphs_per_step=1)
        is_too_few = self.rises and self.rhythm.gains < _RISES["container"]
        if self.form == "container" and is_too_few and self.is_there and not self.growth:
            growth = self._measured()  # it may still explain a jump
            self.growth = growth if growth.total_bytes >= MIB and not self._is_borrowed() else None

    def _settle(self, growth: Growth) -> None:
        """Take a new verdict. Of several accumulations, or heaps of garbage, the largest counts."""
        old = self.growth
        is_repeat = old and old.verdict == growth.verdict and (not growth.is_leak or self.form == "cycle")
        if not (old and is_repeat and _total(old) > _total(growth)):
            self.growth = growth

    def _judge(self) -> None:
        if self.rises < _RISES["container" if self.rhythm.is_by_epoch else self.form]:
            return
        if not self._matters(growth := self._measured()):
            if self.form != "cycle" and self.growth and self.growth.is_leak:  # it no longer looks so
                self._settle(replace(growth, verdict="bounded"))
            return
        if self.form == "cycle":
            return self._settle(replace(growth, verdict="leak"))
        is_young = self.steps < _FEWEST_STEPS and not self.rhythm.is_by_epoch
        if is_young or (self.form == "tensor" and self._clearings and not self.growth):
            return
        if self._clearings and self.steps <= 2 * self._longest:
            verdict: Verdict = self.growth.verdict if self.growth else "accumulation"
        elif (
            self.last.held.is_bounded or self._has_stalled() or self.rhythm.is_erratic or self._slows_to(0.5)
        ):
            verdict = "bounded"
        else:
            verdict = "accumulation" if self._is_one_evaluation() else "leak"
        self._settle(replace(growth, verdict=verdict))

    def _is_one_evaluation(self) -> bool:
        """Whether it only gathered the outputs of one pass, as evaluation code does."""
        if self.stage is None or self.risen.time.is_the_job(self.stage):
            return False
        return self.risen.time.passes[self.stage] == self.first.time.passes[self.stage]

    def _matters(self, growth: Growth) -> bool:
        """Whether this growth is worth reporting. One scalar a step is a metric history, not a leak."""
        if self.form == "cycle":
            return growth.tensor_bytes >= 64 * KIB and growth.tensor_bytes_per_step > 64
        if self.form == "tensor" and not self._is_concatenated():
            return False
        if self.rhythm.is_slow and growth.total_bytes < MIB and growth.graphs < _PLAIN_GAINS:
            return False
        steps = growth.steps_per_gain
        has_many = growth.tensors >= 10_000 and growth.tensors_per_step > 0
        has_tensors = growth.tensor_bytes_per_step * steps > 64 or has_many
        has_host = growth.host_bytes_per_step * steps >= 4 * KIB
        has_host &= growth.host_bytes >= MIB or self.steps < _FEWEST_STEPS
        return (has_tensors and not self._is_borrowed()) or has_host or growth.graphs_per_step > 0


def _total(growth: Growth) -> tuple[int, int]:
    return growth.tensor_bytes + growth.host_bytes, growth.graphs


def _continues(before: VariableSize, now: VariableSize) -> bool:
    """Whether a variable still has all that it had."""
    if now.form != before.form:
        return False
    if now.form == "graph" or now.extent < before.extent:
        return now.extent >= before.extent
    if now.form == "container" and before.oldest is not None:
        return before.oldest() is not None
    return now.identity == before.identity
