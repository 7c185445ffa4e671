"""A clock that the machine's speed and load cannot move."""

import time
from importlib import import_module

# The modules that decide something by how long work took.
TIMED = (
    "planning.probe.marks",
    "capture.profiler.engine",
    "capture.counters.nvml",
    "capture.counters.cuda_history",
    "watchers.host.budget",
)
TICK_S = 2**-13  # sums of it are exact


class FakeClock:
    """Stands in for the `time` module. Each reading takes one tick, and `sleep` adds time without waiting."""

    time_ns = staticmethod(time.time_ns)  # it orders our events among the profiler's, so it must be real

    def __init__(self):
        self.now = 0.0

    def install(self, set_attribute=setattr):
        for name in TIMED:
            set_attribute(import_module(f"memcallbacks.{name}"), "time", self)
        return self

    def sleep(self, seconds):
        self.now += seconds

    def monotonic(self):
        self.now += TICK_S
        return self.now

    perf_counter = thread_time = monotonic
