"""Follows the loader workers of each stage through their lives, which may last one short epoch."""

import mmap
import multiprocessing
import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from memcallbacks.store.notes import HostSample
from memcallbacks.store.schema import StepRow
from memcallbacks.watchers.base import Fit
from memcallbacks.watchers.host.budget import Budget

_TORCHS_NAME = "pt_data_worker"
_MOST_READ = 4  # of one loader's workers
_EVERY_STEP_UNTIL = 256
_FEWEST_FAULTS = 256  # a worker that has had fewer has copied next to nothing


class _Life:
    """The workers of one loader, from the step in which they were first seen."""

    def __init__(self, pids: list[int], *, is_sampled: bool) -> None:
        self.pids, self.is_sampled = pids, is_sampled
        self.steps = self.next_sample = self.faults = 0
        self.sizes: deque[int] = deque(maxlen=3)  # the lowest counts, as a batch in the making comes and goes
        self.unsaid: HostSample | None = None

    def allocated_bytes(self) -> int | None:
        """A worker's mean anonymous memory, which is cheap to read. None once they have ended."""
        pids = self.pids[: _MOST_READ if self.is_sampled else 1]
        with suppress(OSError, psutil.Error):
            if all(sizes := list(map(_anonymous_bytes, pids))):
                return sum(sizes) // len(sizes)
        return None


class WorkerWatch:
    """Samples the first lives of each stage's workers, and then ever fewer."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._budget = Budget(1)
        self._lives: dict[str, _Life] = {}
        self._life_counts: dict[str, int] = {}
        # Where each child was first seen. Lightning may start training's before its sanity check.
        self._stages: dict[int, str] = dict.fromkeys(_children(), "train")
        self._count = self._next_search = 0

    def step_ended(self, row: StepRow) -> None:
        stage = "val" if row["stage"] == "sanity" else row["stage"]
        self._count += 1
        life = self._lives.get(stage)
        if life and not self._follow(life, row):
            self._end(self._lives.pop(stage))
            life, self._next_search = None, self._count
        if not life and (row["batch_idx"] == 0 or self._count >= self._next_search):
            self._next_search = self._count + 1 + self._count // 4
            if pids := self._workers_of(stage):
                count = self._life_counts[stage] = self._life_counts.get(stage, 0) + 1
                life = self._lives[stage] = _Life(pids, is_sampled=count < 4 or count.bit_count() == 1)
                self._follow(life, row)

    def close(self) -> None:
        while self._lives:
            self._end(self._lives.popitem()[1])

    def _workers_of(self, stage: str) -> list[int]:
        self._stages = {pid: self._stages.get(pid, stage) for pid in _children()}
        pids = [pid for pid, seen_in in self._stages.items() if seen_in == stage]
        with suppress(psutil.Error):
            return [pid for pid in pids if psutil.Process(pid).name() == _TORCHS_NAME] or pids
        return []

    def _follow(self, life: _Life, row: StepRow) -> bool:
        """Take a step's reading. Returns whether the workers are still there."""
        life.steps += 1
        if life.steps > _EVERY_STEP_UNTIL and life.steps % 16 and row["batch_idx"]:
            return True
        if (size := life.allocated_bytes()) is None:
            return False
        life.sizes.append(size)
        if life.is_sampled and life.steps > min(len(life.pids), _MOST_READ):  # each starts with a burst
            life.unsaid = HostSample(
                fit=self._fit.number,
                step=row["step"],
                worker_pid=life.pids[0],
                workers=len(life.pids),
                worker_steps=life.steps,
                worker_allocated_bytes=min(life.sizes),
            )
            if life.steps >= life.next_sample:
                life.next_sample = life.steps + 1 + life.steps // (5 if life.steps < 32 else 2)
                self._fit.writer.note(self._with_pages(life.unsaid, life))
                life.unsaid = None
        return True

    def _with_pages(self, sample: HostSample, life: _Life) -> HostSample:
        """Add what a worker still shares with its parent. The kernel walks every page to answer."""
        if self._budget.is_left:
            with self._budget.spending(), suppress(OSError, KeyError):
                folder = Path(f"/proc/{life.pids[0]}")
                faults = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[7])
                if faults < life.faults + _FEWEST_FAULTS:
                    return sample
                life.faults, rollup = faults, (folder / "smaps_rollup").read_text()
                sizes = {name: int(size) * 1024 for name, size in re.findall(r"(\w+): +(\d+) kB", rollup)}
                return replace(
                    sample, worker_bytes=sizes["Private_Dirty"], worker_shared_bytes=sizes["Shared_Dirty"]
                )
        return sample

    def _end(self, life: _Life) -> None:
        if life.unsaid:
            self._fit.writer.note(life.unsaid)


def _children() -> list[int]:
    return sorted(each.pid for each in multiprocessing.active_children() if each.daemon and each.pid)


def _anonymous_bytes(pid: int) -> int:
    if not psutil.LINUX:
        return psutil.Process(pid).memory_info().rss
    descriptor = os.open(f"/proc/{pid}/statm", os.O_RDONLY)
    try:
        _, resident, of_files, *_ = os.read(descriptor, 256).split()
    finally:
        os.close(descriptor)
    return (int(resident) - int(of_files)) * mmap.PAGESIZE
