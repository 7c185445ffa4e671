"""A run and the callback states of format version 1 open in every release. Never record the run again.

It trained `Sequential(Linear(8, 256))` with Adam on batches of 64, for two epochs of 20 steps with a region
each, and kept every output in `kept`. A second fit ran one validation step, asked for 2**50 bytes in the
next, and was killed. Steps 2 and 41 were traced.
"""

import shutil
from pathlib import Path

import pytest

import memcallbacks
from tests.trainers import Regressor, loader, trainer

WEIGHTS, INPUT, OUTPUT = 4 * (8 * 256 + 256), 4 * 64 * 8, 4 * 64 * 256
ADAM = 2 * WEIGHTS + 2 * 4
STATE = {"version": 1, "path": "run", "run_id": "2859ec47d36d4cc6884e6229aec78c34"}


@pytest.fixture
def run():
    return memcallbacks.load(shutil.copytree(Path(__file__).parent / "stored/run_v1", "run"))


def test_its_steps_epochs_and_regions(run):
    steps, epochs = run.steps(), run.epochs()
    assert list(steps.step) == list(range(42))
    assert list(steps.step[steps.traced]) == [2, 41]
    assert list(steps.allocated_bytes) == [WEIGHTS + ADAM + OUTPUT * min(n + 1, 40) for n in range(42)]
    assert epochs[["fit", "epoch", "stage", "step_count"]].to_numpy().tolist() == [
        [0, 0, "train", 20],
        [0, 1, "train", 20],
        [1, 0, "val", 2],
    ]
    assert list(run.regions().delta_bytes) == [OUTPUT + INPUT] * 40


def test_its_traced_step(run):
    top = run.top_ops(1, step=2).iloc[0]
    assert (top.label, top.alloc_bytes, top.source) == ("0.forward.linear_1", OUTPUT, "<stdin>:13")
    root = run.modules(step=2).iloc[0]
    assert (root.parameter_bytes, root.gradient_bytes, root.optimizer_bytes) == (WEIGHTS, WEIGHTS, ADAM)
    assert run.tensors("start", step=2).size_bytes.sum() == WEIGHTS + ADAM + 2 * OUTPUT


def test_its_leak_and_its_end(run):
    leak = run.findings().query("kind == 'leak'").iloc[0]
    assert (leak.holder, leak.size_bytes) == ("kept", 40 * OUTPUT)
    assert (run.oom.step, run.oom.requested_bytes) == (41, 2**50)
    assert run.status == {0: "killed"}
    assert run.summary().count("`kept` (a global") == 1


def test_lightning_resumes_it(run):
    memory = memcallbacks.MemoryTrackerCallback(dirpath="run", verbose=False)
    memory.load_state_dict(STATE)
    trainer(memory, max_epochs=1).fit(Regressor(), loader(2))
    assert list(memory.results.steps().fit) == [0] * 40 + [1] * 2 + [2] * 2


def test_an_exported_fastai_callback_finds_it(run):
    from memcallbacks.fastai import MemoryTrackerCallback

    options = {"trace": "auto", "dirpath": None, "devices": None, "reset_peaks": True, "verbose": True}
    options |= {"python_heap": False, "driver_peak": False, "nvtx": False}
    memory = MemoryTrackerCallback.__new__(MemoryTrackerCallback)
    memory.__setstate__({"options": options, "run": STATE, "attributes": {}})
    assert len(memory.results.steps()) == 42


@pytest.mark.parametrize("topic", ["fault", "store"])
def test_a_run_that_it_closed_as_finished_after_a_fault_reads_as_stopped(run, topic):
    with open("run/rank0/notes.jsonl", "a") as notes:
        notes.write(f'{{"kind":"message","topic":"{topic}","message":"..."}}\n')
        notes.write('{"kind":"closed","status":"finished"}\n')
    assert run.status == {0: "stopped"}
