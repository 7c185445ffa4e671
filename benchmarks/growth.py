"""How the tracer's costs grow with a step's size and a run's length: `python -m benchmarks.growth`."""

import multiprocessing
import statistics
import tempfile
import time

import psutil
import torch
from torch import nn

from memcallbacks import MemoryTracker
from memcallbacks.capture.counters.process import RSS, LinuxRssMeter
from memcallbacks.units import format_bytes


def trace_cost(layers):
    """The op rows of one traced step, the seconds that tracing adds, and the host memory that it takes."""
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    meter, costs = LinuxRssMeter(reset_peaks=True), []
    with (
        tempfile.TemporaryDirectory() as folder,
        MemoryTracker(model, optimizer, trace=[2], dirpath=folder, reset_peaks=False) as tracker,
    ):
        for _ in range(3):
            began, before = time.perf_counter(), meter.read()[RSS].level
            with tracker.step():
                optimizer.zero_grad()
                model(torch.ones(4, 16)).sum().backward()
                optimizer.step()
            costs.append((time.perf_counter() - began, meter.read()[RSS].peak - before))
        rows = len(tracker.results.ops())
    meter.close()
    return rows, costs[2][0] - costs[1][0], costs[2][1]


def long_run(steps=100_000, parts=100):
    with tempfile.TemporaryDirectory() as folder:
        marks = []
        with MemoryTracker(dirpath=folder) as tracker:
            for _ in range(parts):
                began = time.perf_counter()
                for _ in range(steps // parts):
                    with tracker.step():
                        torch.ones(100)
                marks.append((time.perf_counter() - began, psutil.Process().memory_info().rss))
        on_disk = sum(file.stat().st_size for file in tracker.results.path.glob("rank0/steps/*"))
    seconds, rss = zip(*marks, strict=True)
    tenth = parts // 10
    slowdown = min(seconds[-tenth:]) / min(seconds[tenth : 2 * tenth])  # the quickest have the least noise
    print(f"{steps:,} steps: RSS changed by {format_bytes(rss[-1] - rss[tenth])} after the first tenth")
    print(f"  steps in the last tenth take {slowdown:.2f}x the time of those in the second")
    print(f"  {on_disk / steps:.0f} B a step on disk")


if __name__ == "__main__":
    long_run()
    # A new process each time, as the last trace's free memory would hide some of the next one's.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rounds = [pool.map(trace_cost, (200, 2000), chunksize=1) for _ in range(3)]
    for costs in zip(*rounds, strict=True):
        rows, seconds, memory = map(statistics.median, zip(*costs, strict=True))
        print(f"{rows:,} op rows: tracing adds {seconds:.2f} s and {format_bytes(memory)} of host memory")
