"""Times the analysis of a large synthetic run: `python -m benchmarks.scale [--ranks 256] [--steps 10000]`.

One real rank is recorded for a few steps. Its rows and traces are then repeated, with noise, in the layout
of a run of that size. Each question is asked in a new process, whose peak RSS is reported.
"""

import argparse
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memcallbacks
from memcallbacks.store.writer import ROWS_PER_PART, encode_parquet, part_name

QUESTIONS = {
    "epochs()": lambda run: run.epochs(),
    "summary()": lambda run: run.summary(),
    "peak()": lambda run: run.peak(),
    "steps(global_rank=0)": lambda run: run.steps(global_rank=0),
}
TRACED = 3


def record(folder: Path) -> None:
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(20)))
    optimizer = torch.optim.AdamW(model.parameters())
    with memcallbacks.MemoryTracker(model, optimizer, dirpath=folder, trace="all") as tracker:
        for _ in range(TRACED):
            with tracker.step():
                model(torch.randn(64, 256)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()


def replaced(table: pa.Table, **columns: object) -> pa.Table:
    for name, values in columns.items():
        field = table.schema.field(name)
        column = pa.array(np.broadcast_to(values, len(table)), field.type)
        table = table.set_column(table.schema.get_field_index(name), field, column)
    return table


def multiply(sample: Path, folder: Path, ranks: int, steps: int) -> None:
    """Each file of steps is one epoch."""
    random, step = np.random.default_rng(0), np.arange(steps)
    tables = {
        path.relative_to(sample / "rank0").as_posix(): pq.read_table(path)
        for path in sample.rglob("*.parquet")
    }
    step_rows = tables.pop(part_name("steps", 0)).take(np.minimum(step, TRACED - 1))
    epoch_rows = tables.pop(part_name("epochs", 0)).take(np.zeros(-(-steps // ROWS_PER_PART), int))
    firsts = step[::ROWS_PER_PART]
    for rank in range(ranks):
        shutil.copytree(sample / "rank0", folder / f"rank{rank}")
        rows = replaced(
            step_rows,
            step=step,
            batch_idx=step % ROWS_PER_PART,
            epoch=step // ROWS_PER_PART,
            traced=step < TRACED,
            time_s=time.time() + step + random.random(steps),
            duration_s=random.uniform(0.9, 1.0, steps),
            peak_bytes=step_rows["peak_bytes"].to_numpy()
            - (step >= TRACED) * random.integers(0, 2**20, steps),
        )
        files = {part_name("steps", n): rows.slice(first, ROWS_PER_PART) for n, first in enumerate(firsts)}
        counts = np.minimum(steps - firsts, ROWS_PER_PART)
        files[part_name("epochs", 0)] = replaced(epoch_rows, epoch=firsts // ROWS_PER_PART, step_count=counts)
        for name, table in (files | tables).items():
            (folder / f"rank{rank}" / name).write_bytes(encode_parquet(replaced(table, global_rank=rank)))
    shutil.copy(sample / "manifest.json", folder)


def ask(folder: Path, question: str) -> tuple[float, float, float]:
    load = memcallbacks.load  # imports are not part of the answer
    began, began_cpu = time.perf_counter(), time.process_time()
    QUESTIONS[question](load(folder))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - began, time.process_time() - began_cpu, peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as top,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        sample, folder = Path(top, "sample"), Path(top, "run")
        pool.apply(record, (sample,))
        pool.apply(multiply, (sample, folder, arguments.ranks, arguments.steps))
        print(f"{arguments.ranks} ranks, {arguments.steps:,} steps\n")
        print("| Question | Seconds | CPU seconds | Peak RSS, MiB |\n|---|---|---|---|")
        for question in QUESTIONS:
            print(
                "| `{}` | {:.1f} | {:.1f} | {:.0f} |".format(question, *pool.apply(ask, (folder, question)))
            )


if __name__ == "__main__":
    main()
