"""How the tracer's costs grow with a step, a run and a data set: `python -m benchmarks.growth`."""

import itertools
import multiprocessing
import statistics
import tempfile
import time

import numpy as np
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


def start_cost(engine, maker, count, steps=400):
    """Beside a data set: the seconds and host memory of the start, and the seconds of a later step."""
    torch.set_num_threads(1)
    make = (lambda: torch.ones(8)) if maker == "torch" else lambda: torch.from_numpy(np.ones(8, "float32"))
    data, model = [make() for _ in range(count)], nn.Linear(8, 8)
    marks = [(time.process_time(), psutil.Process().memory_info().rss)]
    with (
        tempfile.TemporaryDirectory() as folder,
        MemoryTracker(model, dirpath=folder, engine=engine) as tracker,
    ):
        for _ in range(steps):
            with tracker.step(batch=data[0]):
                model(data[0]).sum().backward()
            marks.append((time.process_time(), psutil.Process().memory_info().rss))
    seconds, rss = np.array(marks).T
    return seconds[3] - seconds[0], rss[3] - rss[0], np.median(np.diff(seconds))


if __name__ == "__main__":
    long_run()
    # A new process each time, as the last trace's free memory would hide some of the next one's.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rounds = [pool.map(trace_cost, (200, 2000), chunksize=1) for _ in range(3)]
        for case in itertools.product(("native", "profiler"), ("torch", "numpy")):
            starts = pool.starmap(start_cost, [(*case, 1), (*case, 1_000_000)] * 3, chunksize=1)
            small, (seconds, memory, step) = np.median(starts[::2], 0), np.median(starts[1::2], 0)
            print(f"{case[0]}, a million tensors from {case[1]}: the start takes {seconds:.1f} s, ", end="")
            print(
                f"{seconds / small[0]:.0f}x, and {format_bytes(int(memory))}; a step {step / small[2]:.2f}x"
            )
    for costs in zip(*rounds, strict=True):
        rows, seconds, memory = map(statistics.median, zip(*costs, strict=True))
        print(f"{rows:,} op rows: tracing adds {seconds:.2f} s and {format_bytes(memory)} of host memory")
