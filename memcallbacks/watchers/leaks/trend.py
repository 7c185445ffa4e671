"""Follows one variable from walk to walk, and judges it: a leak, an accumulation, bounded, or nothing."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from memcallbacks.capture.readings import difference
from memcallbacks.events.decoder import StorageRow
from memcallbacks.options import Stage
from memcallbacks.store.notes import Form, Growth, Verdict
from memcallbacks.units import KIB, MIB
from memcallbacks.watchers.leaks.clock import Moment, WalkTime
from memcallbacks.watchers.leaks.rhythm import Point, Rhythm
from memcallbacks.watchers.leaks.walk import VariableSize

_RISES = {"container": 3, "graph": 3, "tensor": 5, "cycle": 2}
_CONCATENATIONS = ("aten::cat", "aten::concat", "aten::concatenate", "aten::vstack", "aten::hstack")
_FEWEST_STEPS = 4
_PLAIN_CHAIN = 16  # a graph of this many steps needs no second look
_PLAIN_GAINS = 32
_FEW_KEYS = 256
_POINTS_KEPT = 64
_AMOUNTS = ("tensors", "graphs", "tensor_bytes", "host_bytes")


class Trend:
    """The history of one variable's size, and the verdict on it.

    A life begins at `first`, and `risen` is its last rise. After enough rises it is a leak, or bounded if it
    stalls. Letting go ends the life as an accumulation; a later one must last twice as long to be a leak.
    """

    def __init__(self, point: Point, *, is_new: bool) -> None:
        self.growth: Growth | None = None  # the verdict so far
        self.origin: StorageRow | None = None
        self._clearings = self._longest = 0
        self._begin(point)
        self._is_fresh = is_new and (point.held.form != "tensor" or point.held.graphs > 0)

    def _begin(self, point: Point) -> None:
        self.last = point
        self._points = [point]  # the first, and those at which it had risen
        self._earlier: Point | None = None  # the first sight of the size that it had rested at
        self._rested: set[Stage] = set()  # the stages whose steps were seen to add nothing
        self._began: Moment | None = None
        self.rises = 0
        self.is_there = True
        self._is_fresh = False
        self._stages: set[Stage] | None = None  # those that ran whenever it rose
        self._level_rates: deque[tuple[float, float]] = deque(maxlen=5)
        self.origin = point.held.origin or self.origin
        self._find_rhythm()

    def _find_rhythm(self) -> None:
        stage = next(iter(self._stages)) if self._stages and len(self._stages) == 1 else None
        self.rhythm = Rhythm(self._points, stage, self._rested)

    @property
    def first(self) -> Point:
        return self._points[0]

    @property
    def risen(self) -> Point:
        return self._points[-1]

    @property
    def form(self) -> Form:
        return self.last.held.form

    @property
    def stage(self) -> Stage | None:
        return self.rhythm.stage

    def _clock(self, time: WalkTime) -> int:
        return time.count(self.stage)

    @property
    def steps(self) -> int:
        """The number of steps of its own stage over which it has grown."""
        return self.rhythm.steps

    @property
    def span(self) -> int:
        """The number of steps of all stages over which it has grown."""
        return self.risen.time.step - self.first.time.step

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
        """Whether it is a container that has grown, or has turned up, and never let go."""
        return self.form == "container" and not self._clearings and (self.rises > 0 or self._is_fresh)

    @property
    def is_awaited(self) -> bool:
        """Whether it has grown by much, and may well do so again after a long rest."""
        if not self.rises or not self.is_there or self._clearings or self.form == "cycle":
            return False
        is_large = self.risen.held.tensor_bytes + self.risen.held.host_bytes >= MIB
        waited = self.last.time.epochs_done - self.risen.time.epochs_done
        return is_large and not self._has_stalled() and (self.rhythm.is_slow or waited < _FEWEST_STEPS)

    def follow(self, point: Point) -> None:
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
            self._is_fresh = was_fresh and now.form != "tensor"
            return
        ran = set(point.time.steps - self.last.time.steps)
        if now.extent > self.risen.held.extent:
            self._rise(point, ran)
        else:
            self._rested |= ran
            if self._stages and self._stages - ran:
                self._stages -= ran
        self._find_rhythm()
        self.last, self.origin = point, now.origin or self.origin
        self._is_fresh &= not ran
        self._judge()

    def _has_slid(self, point: Point) -> bool:
        """Whether it is a queue, which has more than it could have gained since the last walk."""
        refilled = self._rate("extent") * (self._clock(point.time) - self._clock(self.last.time))
        return point.held.extent > refilled

    def _rise(self, point: Point, ran: set[Stage]) -> None:
        then, now = self.risen.time, point.time
        if not self.rises and self.last is not self.first:
            # It began at some time since the last walk, so rates count from now.
            self._earlier, then = self._points.pop(), now
        elif self.rises and (now.step, now.epochs_done) == (
            then.step,
            then.epochs_done,
        ):  # two hooks have added to it
            self._points.pop()
        if ran:
            self._stages = ran if self._stages is None else self._stages & ran
        self._points.append(point)
        if len(self._points) > _POINTS_KEPT:
            del self._points[_POINTS_KEPT // 2]
        self._find_rhythm()
        if (steps := self._clock(now) - self._clock(then)) and now.position is not None:
            gains = difference(now.allocated, then.allocated) or 0, difference(now.rss, then.rss) or 0
            self._level_rates.append((gains[0] / steps, gains[1] / steps))
        self.rises += 1

    def end(self, time: WalkTime, *, is_queue: bool = False, at_epoch_end: bool = False) -> None:
        """End this life, as the variable has let go of what it held."""
        has_risen = self.form != "cycle" and self.rises >= _RISES[self.form] - 1
        if has_risen and self._matters(growth := self._measured()):
            more = self._clock(time) - self._clock(self.risen.time)
            if at_epoch_end and more <= self.steps_to_next_walk:  # it grew on from the last walk until now
                grown = {name: getattr(growth, name) + round(more * self._rate(name)) for name in _AMOUNTS}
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
        if self.form == "container" and self.rises and self.is_there and not self.growth:
            growth = self._measured()  # too few gains to judge, which may still explain a jump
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

    def _has_stalled(self) -> bool:
        rhythm = self.rhythm
        period = rhythm.length / self.rises if self.form == "tensor" and self.rises else rhythm.period
        idle = rhythm.at(self.last.time) - rhythm.at(self.risen.time)
        return rhythm.gains > 0 and idle >= 2 * period + (not rhythm.is_by_epoch)

    def _slows_to(self, share: float) -> bool:
        """Whether a small container gains ever less, as a cache does when few keys are left to come."""
        is_small = self.form == "container" and self.last.held.extent <= _FEW_KEYS
        return is_small and self.rhythm.late_share(self.last.time) < share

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

    def _is_borrowed(self) -> bool:
        """Whether its tensors were there before, such as a dataset's, and so take no more memory."""
        (then, first), held = self.first, self.risen.held
        if self.origin or held.is_foreign or held.device not in self.risen.time.devices & then.devices:
            return False
        # The last step of a fit may have freed its gradients, so one low level says little.
        return all(
            (difference(now.allocated, then.allocated) or 0) < (held.tensor_bytes - first.tensor_bytes) / 4
            for now, held in self._points[1:][-2:] or self._points
        )

    def _is_concatenated(self) -> bool:
        """Whether a tensor grew by concatenation, and not because batches get larger."""
        (then, first), (now, held) = self.first, self.risen
        made_so = self.origin.op in _CONCATENATIONS if self.origin else "." in held.name
        batches = now.batch_size / then.batch_size if now.batch_size and then.batch_size else 1
        return made_so and held.extent >= max(2, 1.5 * batches) * first.extent

    def _rate(self, amount: str) -> float:
        gain = getattr(self.risen.held, amount) - getattr(self.first.held, amount)
        return max(gain / self.steps, 0) if self.steps else 0

    def _measured(self) -> Growth:
        held, origin, rhythm = self.risen.held, self.origin, self.rhythm
        self._began = began = rhythm.began(self._earlier) or self._began
        amounts = {name: round(getattr(held, name)) for name in _AMOUNTS}
        rates = {f"{name}_per_step": self._rate(name) for name in _AMOUNTS}
        allocated, rss = (_steady(pair[side] for pair in self._level_rates) for side in (0, 1))
        # What a graph has saved for a backward pass that never came shows only in the device's level.
        saved = allocated - rates["tensor_bytes_per_step"] if rates["graphs_per_step"] else 0
        return Growth(
            holder=held.name,
            scope=held.scope,
            form=held.form,
            stage=self.stage,
            first_step=began and began.step,
            first_epoch=began and began.epoch,
            steps_per_gain=rhythm.steps / rhythm.gains if rhythm.gains else 1,
            epochs_per_gain=rhythm.period if rhythm.is_by_epoch else None,
            device=held.device,
            view_bytes=held.view_bytes,
            storage_bytes=held.storage_bytes,
            is_metric=held.is_metric,
            source=origin and origin.source,
            module=origin and origin.module,
            saved_bytes_per_step=max(saved, 0),
            rss_per_step=rss,
            **amounts,  # type: ignore[arg-type]
            **rates,  # type: ignore[arg-type]
        )


def _total(growth: Growth) -> tuple[int, int]:
    return growth.tensor_bytes + growth.host_bytes, growth.graphs


def _steady(rates: Iterable[float]) -> float:
    """A low one of some rates, as batches of changing size move the levels both ways."""
    ordered = sorted(rates)
    return max(ordered[len(ordered) // 4], 0) if ordered else 0


def _continues(before: VariableSize, now: VariableSize) -> bool:
    """Whether a variable still has all that it had."""
    if now.form != before.form:
        return False
    if now.form == "graph" or now.extent < before.extent:
        return now.extent >= before.extent
    if now.form == "container" and before.oldest is not None:
        return before.oldest() is not None
    return now.identity == before.identity
