"""Whatever happens to the disk or the process, training goes on and what was stored opens."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import memcallbacks
from memcallbacks.cli import main
from memcallbacks.errors import MemcallbacksWarning
from tests.store.rows import contents, step_row, steps_of, write_run
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals and limits")

KILLS = 50

# One process that has imported and run everything forks each scenario.
SCRIPT = f"""
import json, os, random, resource, signal, tempfile, time, warnings
from pathlib import Path
import torch
import memcallbacks.store.writer
from memcallbacks import MemoryTracker

torch.set_num_threads(1)
model = torch.nn.Linear(8, 8)
memcallbacks.store.writer.ROWS_PER_PART = 7  # so that kills often hit the packing

def train(name, steps, after_step=lambda step: None):
    with MemoryTracker(model, dirpath=name, trace=range(0, steps, 5)) as tracker:
        for step in range(steps):
            with tracker.step():
                model(torch.ones(4, 8)).sum().backward()
            after_step(step)
    return tracker

def in_child(work):
    if not (pid := os.fork()):
        try:
            work()
        finally:
            os._exit(0)
    return pid

def report(name, fault):
    done = []
    def work():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fault(lambda step: done.append(step))
        os.write(out, json.dumps([len(done), [str(each.message) for each in caught]]).encode())
    source, out = os.pipe()
    os.waitpid(in_child(work), 0)
    os.close(out)
    Path(name + ".json").write_bytes(os.read(source, 2**16))

def full(count):
    def after_step(step):
        count(step)
        if step in (10, 25):  # the kernel refuses to let any file grow; later there is room again
            resource.setrlimit(resource.RLIMIT_FSIZE, (10 if step == 10 else -1, -1))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    train("full", 30, after_step)

train("warm", 8)
from tests.support import hide_heap
hide_heap()  # each child then has little to scan
report("full", full)

random.seed(0)
for index in range({KILLS}):
    source, out = os.pipe()
    pid = in_child(lambda: train(f"killed/{{index}}", 10**6, lambda step: os.write(out, b".")))
    os.close(out)
    done = os.read(source, 1)
    time.sleep(random.uniform(0, 0.08))
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    Path(f"killed/{{index}}.done").write_bytes(done + os.read(source, 2**16))
    os.close(source)
"""


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forked")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_python(SCRIPT)
    return folder


def test_a_killed_process_loses_no_step_that_it_finished(forked):
    counts = set()
    for index in range(KILLS):
        run, done = memcallbacks.load(forked / f"killed/{index}"), (forked / f"killed/{index}.done").stat()
        steps = steps_of(run)
        assert steps in (list(range(done.st_size)), list(range(done.st_size + 1)))
        assert run.status == {0: "killed"}
        assert run.epochs()["step_count"].tolist() == [len(steps)]
        assert sorted(set(run.ops()["step"])) == steps[::5]
        counts.add(len(steps))
    assert len(counts) > 1, "the kills did not come at different moments"


def test_a_full_disk(forked):
    done, warned = json.loads((forked / "full.json").read_text())
    assert done == 30
    assert len(warned) == 1 and "cannot write" in warned[0]
    run = memcallbacks.load(forked / "full")
    assert steps_of(run) == list(range(11))
    assert run.status == {0: "stopped"}
    assert main(["check", str(run.path), "--max-peak=1TiB"]) == 1
    assert "later steps are not stored" in " ".join(run.summary().split())
    assert not list((forked / "full").rglob("*.partial"))


def train(dirpath, after_step=lambda step: None):
    tracker = memcallbacks.MemoryTracker(dirpath=dirpath, trace=[1, 3])
    with pytest.warns(MemcallbacksWarning, match="cannot write") as caught, tracker:
        for step in range(5):
            with tracker.step():
                torch.ones(8)
            after_step(step)
    assert len(caught) == 1
    return tracker.results


def test_a_read_only_disk(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    Path("locked").mkdir(mode=0o500)
    if os.access("locked", os.W_OK):  # nothing is read-only to root, but nobody makes a folder in a file
        Path("locked").rmdir()
        Path("locked").touch()
    run = train("locked/logs/run")
    assert steps_of(run) == list(range(5))
    assert run.path.parent == Path.cwd()


def test_the_folder_is_deleted_mid_run():
    run = train("run", lambda step: shutil.rmtree("run") if step == 2 else None)
    assert not Path("run").exists()
    assert run.steps().empty


def test_the_folder_is_deleted_and_another_job_takes_its_name():
    _, old = write_run(close=False)
    shutil.rmtree("run")
    write_run(steps=2)
    before = contents("run")
    with pytest.warns(MemcallbacksWarning, match="it was replaced"):
        old.append("steps", [step_row(5)])
        old.close("finished")
    assert contents("run") == before
