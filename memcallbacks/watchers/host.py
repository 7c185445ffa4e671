"""The host's memory beyond the process's RSS: how much is left, mapped files, and loader workers."""

import multiprocessing
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from memcallbacks.capture.counters.cgroups import memory_limits
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.notes import HostSample
from memcallbacks.store.schema import StepRow
from memcallbacks.watchers.base import Fit, Watcher

_FREE_S, _TIME_SHARE = 0.15, 0.002  # the kernel walks every page of a worker to answer


def host_capacity() -> int:
    """The machine's memory, or the limit of the container or the job if that is lower."""
    return min([psutil.virtual_memory().total, *(each.limit_bytes for each in memory_limits())])


def host_room() -> int:
    """How much more this process can take before it meets the nearest limit."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = [psutil.virtual_memory().available]
    rooms += [limit - (used.rss if taken is None else taken) for limit, taken in memory_limits()]
    with suppress(AttributeError):  # only Linux and FreeBSD have `ulimit -v` here
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
            rooms.append(limit - used.vms)
    return max(min(rooms), 1)


class HostWatcher(Watcher):
    """Samples the host's memory a few dozen times in a run, each time later than the last by half."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._count, self._next = 0, 2
        self._began, self._spent = time.monotonic(), 0.0
        self._step = 0

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        if rows:
            self._count, self._step = self._count + 1, rows[0]["step"]
            if self._count >= self._next:
                self._next += max(self._next // 2, 2)
                self._sample()

    def close(self) -> None:
        if self._count > 2:
            self._sample()

    def _sample(self) -> None:
        began = time.thread_time()
        # Pages of mapped files count as RSS, but the kernel takes them back at need.
        mapped = getattr(psutil.Process().memory_info(), "shared", None)
        sample = HostSample(fit=self._fit.number, step=self._step, mapped_bytes=mapped)
        workers = sorted(each.pid for each in multiprocessing.active_children() if each.daemon and each.pid)
        if workers and self._spent < _FREE_S + _TIME_SHARE * (time.monotonic() - self._began):
            with suppress(psutil.Error):
                size = _own_bytes(workers[0])
                sample = replace(sample, worker_bytes=size, worker_pid=workers[0], workers=len(workers))
            self._spent += time.thread_time() - began
        self._fit.writer.note(sample)


def _own_bytes(pid: int) -> int:
    """A process's private memory. RSS would miss the pages that a forked worker copies from its parent."""
    with suppress(OSError, IndexError):
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
        return int(rollup.split(b"Private_Dirty:")[1].split()[0]) * 1024
    return psutil.Process(pid).memory_info().rss
