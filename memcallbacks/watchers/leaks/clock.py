"""Counts a fit's steps by stage, and tells when a walk was taken."""

from collections import Counter, deque
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from memcallbacks.options import Stage
from memcallbacks.store.schema import StepRow

_PASSES_KEPT = 1024


class Moment(NamedTuple):
    """A step's number, and its epoch's."""

    step: int
    epoch: int


class Pass(NamedTuple):
    """The start of one unbroken run of a stage's steps in an epoch."""

    stage: Stage
    start: Moment
    steps_before: Counter[Stage]


class WalkTime(NamedTuple):
    """When a walk was taken, and the levels at the end of the last step."""

    step: int
    epoch: int
    steps: Counter[Stage]
    passes: Counter[Stage]
    allocated: int | None
    rss: int | None
    devices: frozenset[str]  # those that `allocated` is the sum over
    epochs_done: int = 0  # an epoch is done once its training steps are
    position: int | None = 0  # of the step in its pass. None after the pass, when the levels are out of date
    batch_size: int | None = None  # in elements
    log: Sequence[Pass] = ()  # the latest passes

    def is_the_job(self, stage: Stage | None) -> bool:
        """Whether a stage is what the fit is for: training, or an evaluation that is all there is."""
        return stage in (None, "train") or (len(self.passes) == 1 and stage != "predict")

    def count(self, stage: Stage | None) -> int:
        """The steps so far of one stage, or of all."""
        return _count(self.steps, stage)

    def nth_step(self, stage: Stage | None, nth: int) -> Moment | None:
        """The step that brought `count(stage)` to `nth`, unless it is too long ago."""
        for each in reversed(self.log):
            if stage in (None, each.stage) and (before := _count(each.steps_before, stage)) < nth:
                return Moment(each.start.step + nth - before - 1, each.start.epoch)
        return None

    def start_of(self, epoch: int) -> Moment | None:
        """The first step of an epoch, or of the fit if that began later; unless it is too long ago."""
        found = next((each for each in self.log if each.start.epoch >= epoch), None)
        is_first = found and (found is not self.log[0] or not found.steps_before)
        return found.start if found and is_first else None


def _count(steps: Counter[Stage], stage: Stage | None) -> int:
    return steps[stage] if stage else steps.total()


class Clock:
    """Follows a fit step by step. Its main stage is training, or the only one that there is."""

    def __init__(self) -> None:
        self.stage: Stage = "train"
        self.steps: Counter[Stage] = Counter()
        self.count = self.position = self.epochs = 0
        self._passes: Counter[Stage] = Counter()
        self._log: deque[Pass] = deque(maxlen=_PASSES_KEPT)
        self._main: Pass | None = None  # the main stage's first pass in its latest epoch
        self._row = StepRow()

    def tick(self, row: StepRow) -> None:
        self._row, self.stage = row, "val" if row["stage"] == "sanity" else row["stage"]
        self.position += 1
        if not self._log or (self._log[-1].stage, self._log[-1].start.epoch) != (self.stage, row["epoch"]):
            self._log.append(Pass(self.stage, Moment(row["step"], row["epoch"]), self.steps.copy()))
            self._passes[self.stage] += 1
            self.position = 0
            main = self._main
            if self._is_main and (not main or (main.stage, main.start.epoch) != (self.stage, row["epoch"])):
                self._main, self.epochs = self._log[-1], self.epochs + 1
        self.count += 1
        self.steps[self.stage] += 1

    @property
    def _is_main(self) -> bool:
        return self.stage == "train" or not self.steps["train"]

    @property
    def steps_into_epoch(self) -> int:
        return self._row["step"] - self._main.start.step if self._main else 0

    def now(self, rows: list[StepRow], *, after_pass: bool) -> WalkTime:
        """The time, with the levels of these rows."""
        is_done = after_pass or not self._is_main
        shape = rows[0].get("batch_shape")
        return WalkTime(
            self._row["step"],
            self._row["epoch"],
            self.steps.copy(),
            self._passes.copy(),
            allocated_in(rows),
            rows[0]["rss_bytes"],
            frozenset(row["device"] for row in rows if row["allocated_bytes"] is not None),
            self._main.start.epoch + is_done if self._main else 0,
            None if after_pass else self.position,
            prod(shape) if shape else None,
            self._log,
        )


def allocated_in(rows: list[StepRow]) -> int | None:
    """The level of tensors at a step's end, over all devices."""
    total = 0
    for row in rows:
        if row["allocated_bytes"] is None:
            return None
        total += row["allocated_bytes"]
    return total
