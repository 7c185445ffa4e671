"""Runs that are written through the store alone, with figures that follow from the step's number."""

from pathlib import Path

from memcallbacks.store.directory import RunDirectory
from memcallbacks.store.notes import Opened


def step_row(step, rank=0, fit=0):
    return {
        "step": step,
        "global_rank": rank,
        "device": "cpu",
        "stage": "train",
        "fit": fit,
        "epoch": 0,
        "traced": False,
        "time_s": 1.5 * step,
        "duration_s": 0.25,
        "peak_exact": True,
        "start_bytes": 100,
        "allocated_bytes": 100,
        "peak_bytes": 1000 + step + rank,
    }


def begin(directory, place, rank=0, world_size=1, agree=lambda proposal: proposal):
    return directory.open(str(place), ".", agree, rank, Opened(world_size=world_size))


def write_run(place="run", steps=5, directory=None, close=True):
    directory = directory or RunDirectory()
    writer = begin(directory, place)
    writer.append("steps", [step_row(directory.next_step + n, fit=directory.next_fit) for n in range(steps)])
    if close:
        writer.close("finished")
    return directory, writer


def steps_of(run):
    return run.steps()["step"].tolist()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
