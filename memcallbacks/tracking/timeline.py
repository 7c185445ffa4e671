"""One fit as intervals of time: steps, the gaps between them, epochs and regions. Each ends as stored rows.

No framework pairs every start with an end, so ending twice is harmless, and any start ends an open step.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memcallbacks.capture.readings import Interval, Sample
from memcallbacks.capture.sampler import Sampler
from memcallbacks.options import Stage
from memcallbacks.store.schema import EpochRow, RegionRow, StepRow
from memcallbacks.tracking.rows import epoch_row, region_row, step_row
from memcallbacks.tracking.traces import Traces
from memcallbacks.watchers.base import Fit, Watcher


@dataclass
class _Epoch:
    """One stage's epoch, while it is open."""

    interval: Interval
    number: int
    step_count: int = 0
    last_step: int = 0


@dataclass(eq=False)
class Region:
    """One pass through a region."""

    identity: RegionRow
    interval: Interval | None = None  # until its first sample is handed on


class Timeline:
    """Cuts one fit's samples into steps, epochs and regions, stores them, and notifies the watchers."""

    def __init__(self, fit: Fit, first_step: int, watchers: list[Watcher]) -> None:
        self.next_step = first_step
        self.last_step: StepRow | None = None
        self._fit, self._watchers, self._first_step = fit, watchers, first_step
        self._step: StepRow | None = None
        self._step_began = 0.0
        self._now = self._gap = self._whole = Interval({})  # `_now` is the open step, or else the gap
        self._epoch_number = 0
        self._epochs: dict[Stage, _Epoch] = {}  # open, by stage
        self._stage: Stage = "train"  # the one that the time between steps belongs to
        self._regions: list[Region] = []
        self._region_depth = 0
        self.sampler = Sampler(
            fit.options, fit.engine, fit.tracked, self._absorb, fit.warn_once, fit.writer.open_last_op
        )
        self._traces = Traces(fit, self.sampler, self.notify)

    def begin(self, set_up: Sample) -> None:
        """`set_up` has the peaks of an earlier time that count as the fit's. Others from then do not."""
        with self.sampler.between_recordings():
            pass  # it counts what is there
        self.sampler.forget_own_work()
        self._now, self._whole = Interval(self.sampler.latest), Interval(self.sampler.latest)
        self._gap = self._now
        if set_up:
            self._absorb(set_up)
            self._now.last = self._whole.last = self.sampler.latest

    def _absorb(self, sample: Sample) -> None:
        self._now.absorb(sample, self.next_step)
        self._whole.absorb(sample, self.next_step)
        if epoch := self._epochs.get(self._stage):
            epoch.interval.absorb(sample, self.next_step)
        for region in self._regions:
            if region.interval:
                region.interval.absorb(sample, self.next_step)

    def notify(self, hook: str, *arguments: Any) -> None:
        for watcher in self._watchers:
            try:
                getattr(watcher, hook)(*arguments)
                if watcher.used_memory:
                    watcher.used_memory = False
                    self.sampler.forget_own_work()
            except Exception as error:
                self._watchers = [other for other in self._watchers if other is not watcher]
                name = type(watcher).__name__
                self._fit.warn_once(
                    name, f"{name} failed ({error!r}) and is off for this fit. Training goes on."
                )
                if hook != "close":
                    with suppress(Exception):  # it may well fail in the same way again
                        watcher.close()

    @property
    def _devices(self) -> list[str]:
        return self.sampler.devices or ["cpu"]  # the process's figures need a row even with no device

    @property
    def open_step(self) -> StepRow | None:
        return self._step

    def begin_epoch(self, number: int) -> None:
        self.end_step()
        with self.sampler.between_recordings():
            self._epoch_number = number
            self.sampler.review_models()
            self.notify("epoch_began")

    def end_epoch(self, stage: Stage | None = None) -> list[EpochRow]:
        """End one stage's epoch, or all that are open."""
        self.end_step()
        rows: list[EpochRow] = []
        if self._epochs:
            with self.sampler.between_recordings():
                for name in [name for name in self._epochs if stage in (None, name)]:
                    rows += self._epoch_rows(name, self._epochs.pop(name))
                    self._traces.epoch_ended(name, self.next_step)
                self._stage = next(reversed(self._epochs), self._stage)
                if rows:
                    self._fit.writer.append("epochs", rows)
                    self.notify("epoch_ended", rows)
                    self._fit.writer.end_epoch()
        return rows

    def _epoch_rows(self, stage: Stage, epoch: _Epoch) -> list[EpochRow]:
        epoch.interval.duration_s = time.time() - epoch.interval.time_s
        identity = EpochRow(fit=self._fit.number, epoch=epoch.number, stage=stage, global_rank=self._fit.rank)
        identity["step_count"] = epoch.step_count
        return [epoch_row(identity, epoch.interval, epoch.last_step, device) for device in self._devices]

    def begin_step(self, stage: Stage, batch: Any, batch_idx: int | None, global_step: int | None) -> None:
        self.end_step()
        if stage in self._epochs and self._epochs[stage].number != self._epoch_number:
            self.end_epoch(stage)
        # The wait for a batch belongs to the stage that the batch is for.
        epoch = self._epochs.get(stage) or _Epoch(Interval(self.sampler.latest), self._epoch_number)
        self._epochs[stage], self._stage = epoch, stage
        with self.sampler.between_recordings():
            planned = self._fit.schedule.wants(self.next_step, stage, opens_epoch=epoch.step_count == 0)
            batch_shape = self.sampler.begin_step(stage, batch, planned)
            self._now = Interval(self.sampler.latest)
            self._step = {
                "step": self.next_step,
                "global_rank": self._fit.rank,
                "stage": stage,
                "fit": self._fit.number,
                "epoch": epoch.number,
                "batch_idx": epoch.step_count if batch_idx is None else batch_idx,
                "global_step": global_step,
                "traced": False,
                "rows_missing": False,
                "batch_shape": batch_shape,
            }
            if planned:
                self.notify("trace_planned", self.sampler.named)
            self.notify("step_began", self._step)
        self._step_began = time.perf_counter()

    def end_step(self, *, ran_out: bool = False) -> list[StepRow]:
        """End the open step, if there is one. One that `ran_out` of memory is traced if it can be."""
        if self._step is None:
            return []
        self._now.duration_s = time.perf_counter() - self._step_began
        step, self._step = self._step, None
        with self.sampler.between_recordings() as recorded:
            rows = [step_row(step, self._now, self._gap, device) for device in self._devices]
            decoded = self._traces.step_ended(recorded, rows, ran_out=ran_out) if recorded else None
            step["traced"] = decoded is not None
            self._fit.writer.append("steps", rows)
            self._fit.schedule.step_done(step["stage"])
            epoch = self._epochs[step["stage"]]
            epoch.step_count, epoch.last_step = epoch.step_count + 1, self.next_step
            self.next_step, self.last_step = self.next_step + 1, step
            self.notify("step_ended", rows, decoded)
            del recorded, decoded  # the sampler hands their memory back as this block ends
            self._now = self._gap = Interval(self.sampler.latest)
        return rows

    def discard_step(self) -> None:
        """Make the open step, which turned out to be set-up, a part of the gap before the first real one."""
        if self._step is not None:
            step, self._step = self._step, None
            with self.sampler.between_recordings(discard=True):
                self._gap = self._now
                if not self._epochs[step["stage"]].step_count:
                    del self._epochs[step["stage"]]
                self.notify("step_ended", [], None)

    def begin_region(self, name: str) -> Region:
        region = Region(RegionRow(global_rank=self._fit.rank, region=name, time_s=time.time()))
        region.identity |= {"step": self.next_step if self._step else None, "depth": self._region_depth}
        self._region_depth += 1

        def begin() -> None:
            region.interval = Interval(self.sampler.latest)
            self._regions.append(region)

        self.sampler.sample_now(begin)
        self.notify("region_began", name)
        return region

    def end_region(self, region: Region) -> None:
        duration_s = time.time() - region.identity["time_s"]
        self._region_depth -= 1

        def end() -> None:
            if region.interval and region in self._regions:
                self._regions.remove(region)
                region.interval.duration_s = duration_s
                rows = [region_row(region.identity, region.interval, device) for device in self._devices]
                self._fit.writer.append("regions", rows)

        self.notify("region_ended", region.identity["region"])
        self.sampler.sample_now(end)

    def finish(self) -> None:
        """End whatever is open."""
        self.end_epoch()
        with self.sampler.between_recordings():
            self._whole.duration_s = time.time() - self._whole.time_s
            if count := self.next_step - self._first_step:
                fit = EpochRow(fit=self._fit.number, global_rank=self._fit.rank, step_count=count)
                rows = [epoch_row(fit, self._whole, self.next_step - 1, device) for device in self._devices]
                self._fit.writer.append("fits", rows)
            self._traces.finish()
