"""An earlier run is never overwritten, and a resumed one keeps its history."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pandas as pd
import pytest

import memcallbacks
from memcallbacks.errors import FormatError, MemcallbacksWarning, UsageError
from memcallbacks.store.directory import RunDirectory
from memcallbacks.store.folders import Folder
from tests.store.rows import begin, contents, step_row, steps_of, write_run


def resuming(earlier):
    directory = RunDirectory()
    directory.resume(earlier.state())
    return directory


def at_once(locations, place="run"):
    """Each has looked at the folder before any of them takes it."""
    barrier = Barrier(len(locations))

    def job(index):
        writer = begin(locations[index], place, agree=lambda proposal: (barrier.wait(), proposal)[1])
        writer.append("steps", [step_row(100 + index)])
        writer.close("finished")

    with ThreadPoolExecutor(len(locations)) as pool:
        list(pool.map(job, range(len(locations))))


def test_jobs_that_are_given_one_folder_at_once_get_one_each():
    at_once(locations := [RunDirectory() for _ in range(4)])
    assert sorted(each.folder.name for each in locations) == ["run", "run_1", "run_2", "run_3"]
    for index, directory in enumerate(locations):
        assert steps_of(memcallbacks.load(directory.folder)) == [100 + index]


@pytest.mark.parametrize("place", ["run", "elsewhere"])
def test_jobs_that_resume_one_run_at_once_get_a_folder_each(place):
    first, _ = write_run(steps=2)
    at_once(locations := [resuming(first) for _ in range(3)], place)
    assert len({each.folder for each in locations}) == 3
    for index, directory in enumerate(locations):
        steps = steps_of(memcallbacks.load(directory.folder))
        # One job carries on in the old folder, and the history that the others copy may have its step.
        assert (steps[:2], steps[-1]) == ([0, 1], 100 + index)
    assert len(steps_of(memcallbacks.load(place))) == 3


def test_resuming_a_run_that_is_being_written_branches_off():
    first, writer = write_run(steps=2, close=False)
    second, _ = write_run(steps=1, directory=resuming(first))
    writer.close("finished")
    assert steps_of(memcallbacks.load("run")) == [0, 1]
    assert steps_of(memcallbacks.load(second.folder)) == [0, 1, 2]


def test_later_fits_and_resumed_ones_carry_on():
    directory, _ = write_run(steps=2)
    write_run(steps=1, directory=directory)
    write_run(steps=1, directory=resuming(directory))
    steps = memcallbacks.load("run").steps()
    assert steps[["fit", "step"]].to_numpy().tolist() == [[0, 0], [0, 1], [1, 2], [2, 3]]


def job(locations, place, steps_by_rank):
    """The last rank comes first, and so makes the proposal that counts."""
    agreed = {}
    for rank in reversed(range(len(locations))):
        directory = locations[rank]
        writer = begin(directory, place, rank, len(locations), lambda own: agreed.setdefault("start", own))
        rows = [
            step_row(directory.next_step + n, rank, directory.next_fit) for n in range(steps_by_rank[rank])
        ]
        writer.append("steps", rows)
        writer.close("failed")


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_ranks_resume_in_step_after_a_crash_whatever_their_number(world_size):
    job(crashed := [RunDirectory(), RunDirectory()], "run", [3, 2])
    job([resuming(crashed[0]) for _ in range(world_size)], "next", [1] * world_size)
    steps = memcallbacks.load("next").steps()
    assert steps[steps["fit"] == 0]["step"].tolist() == [0, 1, 2, 0, 1]
    assert steps[steps["fit"] == 1]["step"].tolist() == [3] * world_size


def test_a_copy_of_a_tracker_has_a_run_of_its_own():
    original = memcallbacks.MemoryTracker(trace="none")
    twin = copy.deepcopy(original)
    with original:
        pass
    assert (len(original.results.steps()), twin.results.path) == (1, None)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("[]")])
def test_a_run_with_no_good_manifest_is_left_alone(damage):
    write_run()
    damage(Path("run/manifest.json"))
    before = contents("run")
    assert write_run()[0].folder.name == "run_1"
    assert contents("run") == before


@pytest.mark.parametrize("name", ["a b", "lr=[0.1]*", "x::y", "größe"])
def test_odd_folder_names(name):
    write_run(f"logs/{name}/memory")
    assert steps_of(memcallbacks.load(memcallbacks.load("logs").save(name))) == list(range(5))


def test_a_log_folder_with_several_runs_lists_them():
    write_run("logs/a")
    shutil.copytree("logs/a", "logs/b")
    with pytest.raises(FormatError, match=r"holds 2 runs.*logs/a, .*logs/b"):
        memcallbacks.load("logs")


def test_a_silent_rank_on_another_host_is_dead_even_in_a_fresh_copy():
    _, writer = write_run(close=False)
    shutil.copytree("run", "copy")
    writer.close("finished")
    notes = Path("copy/rank0/notes.jsonl")
    opened = json.loads(notes.read_text()) | {"host": "elsewhere"}
    for age_s, status in ((10, "running"), (1000, "killed")):
        notes.write_text(json.dumps(opened | {"time_s": opened["time_s"] - age_s}) + "\n")
        assert memcallbacks.load("copy").status == {0: status}


def test_save_copies_a_run_that_is_being_written():
    _, writer = write_run(close=False)
    (writer.path / "extra.txt").write_text("kept")
    run = memcallbacks.load("run")
    saved = memcallbacks.load(run.save("copy"))
    pd.testing.assert_frame_equal(saved.steps(), run.steps())
    writer.append("steps", [step_row(5)])
    writer.close("finished")
    assert (steps_of(saved), saved.status) == (list(range(5)), {0: "finished"})
    assert Folder("copy").read("rank0/extra.txt") == b"kept"


def test_save_overwrites_nothing():
    write_run()
    Path("file").write_text("mine")
    before = contents(".")
    for place, message in (("run", "not empty"), ("file", "not empty"), ("file/x", "cannot be written")):
        with pytest.raises(UsageError, match=message):
            memcallbacks.load("run").save(place)
    assert contents(".") == before


def test_a_question_about_one_rank_reads_only_its_files(monkeypatch):
    job([RunDirectory() for _ in range(3)], "run", [2, 2, 2])
    run, read, original = memcallbacks.load("run"), set(), Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, name: (read.add(name[:5]), original(self, name))[1])
    for question in (run.steps, run.epochs, run.regions, run.peak, run.ops, run.findings):
        question(global_rank=1)
    assert read == {"rank1"}


@pytest.mark.parametrize("place", ["run", "memory://taken/run"])
def test_rank_0_says_once_that_the_chosen_folder_was_taken(place):
    job([RunDirectory(place), RunDirectory(place)], place, [1, 1])
    with pytest.warns(MemcallbacksWarning, match=r"run is taken .* stored in \S*run_1\. ") as caught:
        job(second := [RunDirectory(place), RunDirectory(place)], place, [1, 1])
    assert len(caught) == 1
    job(second, place, [1, 1])
    assert steps_of(memcallbacks.load(f"{place}_1")) == [0, 1, 0, 1]


def test_a_chosen_folder_that_is_a_link_or_is_resumed_is_not_taken():
    Path("run").symlink_to("disk")
    first, _ = write_run(steps=1, directory=RunDirectory("run"))
    (second := RunDirectory("run")).resume(first.state())
    write_run(steps=1, directory=second)
    assert steps_of(memcallbacks.load("run")) == [0, 1]


def test_a_resumed_run_finds_its_numbered_folder_among_later_ones():
    directories = [write_run(steps=1)[0] for _ in range(3)]
    assert write_run(steps=1, directory=resuming(directories[1]))[0].folder.name == "run_1"
