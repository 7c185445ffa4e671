"""The cost of `memcallbacks watch` on a long run: `python -m benchmarks.watch [--ranks 1] [--steps 1000000]`.

The run is that of `benchmarks.scale`. Before each refresh every rank adds ten steps, each with a new peak.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from benchmarks.scale import multiply, record
from memcallbacks.reports.follower import Lookout
from memcallbacks.reports.live import screen
from memcallbacks.store.notes import Opened
from memcallbacks.store.writer import Writer, part_name
from memcallbacks.units import MIB

REFRESHES, NEW_STEPS = 20, 10


def cpu_ms(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1e3


def measure(folder: Path, ranks: int, steps: int) -> dict[str, float]:
    row = pq.read_table(folder / "rank0" / part_name("steps", 0)).to_pylist()[-1]
    writers = [Writer(folder, rank, Opened(world_size=ranks)) for rank in range(ranks)]
    job, before = Lookout(str(folder)).next_run(), psutil.Process().memory_info().rss

    def refresh() -> None:
        job.refresh()
        screen(job, 120, 40)

    def grow_and_refresh(number: int) -> float:
        new = range(steps + number * NEW_STEPS, steps + (number + 1) * NEW_STEPS)
        for rank, writer in enumerate(writers):
            of_rank = row | {"global_rank": rank}
            writer.append("steps", [of_rank | {"step": n, "peak_bytes": 2**30 + n} for n in new])
        return cpu_ms(refresh)

    figures = {"First look, ms": cpu_ms(refresh)}
    job._diagnosis_due = float("inf")
    figures["Refresh, ms"] = statistics.median(map(grow_and_refresh, range(REFRESHES)))
    figures["With nothing new, ms"] = statistics.median(cpu_ms(refresh) for _ in range(REFRESHES))
    job._diagnosis_due = 0
    figures["With findings, ms"] = grow_and_refresh(REFRESHES)
    highest_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    memory = {
        "RSS before": before,
        "After": psutil.Process().memory_info().rss,
        "Highest": highest_kib * 1024,
    }
    return figures | {f"{name}, MiB": size / MIB for name, size in memory.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as top,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        sample, folder = Path(top, "sample"), Path(top, "run")
        pool.apply(record, (sample,))
        pool.apply(multiply, (sample, folder, arguments.ranks, arguments.steps))
        for name, figure in pool.apply(measure, (folder, arguments.ranks, arguments.steps)).items():
            print(f"{name:<24}{figure:8.0f}")


if __name__ == "__main__":
    main()
