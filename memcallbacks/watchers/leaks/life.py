"""What the walks have measured of one variable since it last let go."""

from collections import deque
from collections.abc import Iterable

from memcallbacks.capture.readings import difference
from memcallbacks.events.decoder import StorageRow
from memcallbacks.options import Stage
from memcallbacks.store.notes import Form, Growth
from memcallbacks.watchers.leaks.clock import Moment, WalkTime
from memcallbacks.watchers.leaks.rhythm import Point, Rhythm
from memcallbacks.watchers.leaks.walk import VariableSize

_CONCATENATIONS = ("aten::cat", "aten::concat", "aten::concatenate", "aten::vstack", "aten::hstack")
_FEW_KEYS = 256
_POINTS_KEPT = 64
AMOUNTS = ("tensors", "graphs", "tensor_bytes", "host_bytes")


class Life:
    """A variable's sizes, and the rates that follow. It begins at `first`, and `risen` is its last rise."""

    origin: StorageRow | None = None
    _enlargement = 1.0

    def _begin(self, point: Point) -> None:
        self.last = point
        self._points = [point]  # the first, and those at which it had risen
        self._earlier: Point | None = None  # the first sight of the size that it had rested at
        self._rested: set[Stage] = set()  # the stages whose steps were seen to add nothing
        self._began: Moment | None = None
        self.rises = 0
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

    def enlargement(self, now: VariableSize) -> float:
        """How many times larger a tensor has become that is known not to be made by concatenation."""
        is_made_anew = self.origin is not None and self.origin.op not in _CONCATENATIONS
        has_risen = self.form == now.form == "tensor" and self.rises >= 2
        return now.extent / self.first.held.extent if is_made_anew and has_risen else 1

    def _add(self, point: Point) -> None:
        ran = set(point.time.steps - self.last.time.steps)
        if point.held.extent > self.risen.held.extent:
            self._rise(point, ran)
        else:
            self._rested |= ran
            if self._stages and self._stages - ran:
                self._stages -= ran
            self._find_rhythm()
        self.last, self.origin = point, point.held.origin or self.origin

    def _rise(self, point: Point, ran: set[Stage]) -> None:
        then, now = self.risen.time, point.time
        if not self.rises and self.last is not self.first:
            # It began at some time since the last walk, so rates count from now.
            self._earlier, then = self._points.pop(), now
        elif self.rises and now.step == then.step and now.epochs_done == then.epochs_done:  # in a second hook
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

    def _has_stalled(self) -> bool:
        rhythm = self.rhythm
        period = rhythm.length / self.rises if self.form == "tensor" and self.rises else rhythm.period
        idle = rhythm.at(self.last.time) - rhythm.at(self.risen.time)
        return rhythm.gains > 0 and idle >= 2 * period + (not rhythm.is_by_epoch)

    def _slows_to(self, share: float) -> bool:
        """Whether a small container gains ever less, as a cache does when few keys are left to come."""
        is_small = self.form == "container" and self.last.held.extent <= _FEW_KEYS
        return is_small and self.rhythm.late_share(self.last.time) < share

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
        batches = self._enlargement
        if now.batch_size and then.batch_size:
            batches = now.batch_size / then.batch_size
        return made_so and held.extent >= max(2, 1.5 * batches) * first.extent

    def _rate(self, amount: str) -> float:
        gain = getattr(self.risen.held, amount) - getattr(self.first.held, amount)
        return max(gain / self.steps, 0) if self.steps else 0

    def _measured(self) -> Growth:
        held, origin, rhythm = self.risen.held, self.origin, self.rhythm
        self._began = began = rhythm.began(self._earlier) or self._began
        amounts = {name: round(getattr(held, name)) for name in AMOUNTS}
        rates = {f"{name}_per_step": self._rate(name) for name in AMOUNTS}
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


def _steady(rates: Iterable[float]) -> float:
    """A low one of some rates, as batches of changing size move the levels both ways."""
    ordered = sorted(rates)
    return max(ordered[len(ordered) // 4], 0) if ordered else 0
