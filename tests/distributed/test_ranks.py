"""How the ranks of a job come to be one run."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import memcallbacks
from tests.distributed.models import MODEL_BYTES, MODULES
from tests.support import MIB


def steps_by_rank(run):
    return run.steps().groupby("global_rank")["step"].apply(list).to_dict()


def test_torch_has_nothing_to_complain_of(plain, in_subprocesses, spawned):
    for job in (plain, in_subprocesses, spawned):
        assert "Memory block of unknown size" not in job.output
        assert "The .grad attribute" not in job.output


def test_each_tracker_gets_one_default_folder_for_all_ranks(plain):
    assert sorted(path.name for path in (plain.folder / "memory_logs").iterdir()) == [
        "version_0",
        "version_1",
    ]
    assert plain.facts("default", 0) == plain.facts("default", 1)
    assert steps_by_rank(plain.run("memory_logs/version_1")) == {0: [0], 1: [0]}


def test_uneven_inputs(plain):
    assert steps_by_rank(plain.run("uneven")) == {0: [0, 1], 1: [0, 1, 2, 3, 4]}


def test_an_exception_on_one_rank_holds_up_nobody_and_the_next_fit_is_in_step_again(plain):
    assert steps_by_rank(plain.run("raises")) == {0: [0, 1, 2, 3, 4], 1: [0, 1, 4]}


def test_a_killed_rank_is_named_and_all_stay_readable(plain):
    run = plain.run("killed")
    assert run.status == {0: "finished", 1: "killed"}
    assert run.epochs()["step_count"].tolist() == [5, 3]
    assert "Killed before the end: rank 1." in run.summary()


def test_each_nodes_folder_opens_alone_and_names_the_ranks_it_lacks(plain):
    for rank in (0, 1):
        run = plain.run(f"nodes/{rank}/memory")
        assert steps_by_rank(run) == {rank: [0]}
        assert run.missing_ranks == [1 - rank]


def test_folders_of_several_nodes_merge(plain):
    for rank in (0, 1):
        shutil.copytree(plain.folder / f"nodes/{rank}/memory", "copied", dirs_exist_ok=True)
    for run in (memcallbacks.load("copied"), plain.run("nodes")):
        steps = run.steps()
        assert (steps["peak_bytes"] - steps["start_bytes"]).tolist() == [4000, 8000]
        assert run.missing_ranks == []


def test_fastai_distrib_ctx(plain):
    assert plain.facts("fastai", 0) == plain.facts("fastai", 1)
    run = plain.run("fastai")
    assert run.epochs().groupby(["global_rank", "stage"])["step_count"].sum().tolist() == [4, 4, 4, 4]
    assert "aten::zeros_like" not in set(run.ops(step=1)["op"])  # which is how the buckets are found
    assert set(run.modules(step=1)["module"]) == MODULES
    # Not the whole category: whether gloo still holds the loss that fastai reduced is a race.
    buckets = run.tensors(step=1).query("tensor == 'DDP bucket 0'")
    assert buckets[["category", "size_bytes"]].to_numpy().tolist() == [["communication", MODEL_BYTES]]


def test_logged_metrics_are_rank_zeros_and_the_summary_names_the_highest(in_subprocesses):
    folder = in_subprocesses.folder / "logged/lightning_logs/version_0"
    run, logged = memcallbacks.load(folder), pd.read_csv(folder / "metrics.csv")
    assert (logged["memory/train/peak_mib"].dropna() * MIB).tolist() == pytest.approx(
        run.steps(global_rank=0)["peak_bytes"].tolist()
    )
    assert "rank 1" in run.summary()
    assert in_subprocesses.output.count("Peak: ") == 1  # only rank 0 prints


def test_a_resumed_fit_keeps_every_ranks_history(in_subprocesses):
    first, resumed = (in_subprocesses.run(f"logged/lightning_logs/version_{n}") for n in (0, 1))
    assert steps_by_rank(first) == {rank: [0, 1, 2] for rank in (0, 1)}
    assert steps_by_rank(resumed) == {rank: [0, 1, 2, 3, 4, 5] for rank in (0, 1)}
    assert resumed.epochs()[["fit", "epoch"]].to_numpy().tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("name", "folder"), [("forked", "forked/memory_logs/version_0"), ("spawned", "ddp-wrapper")]
)
def test_the_parent_has_the_results_and_a_later_test_continues_them(spawned, name, folder):
    seen = spawned.facts(f"{name}-parent")
    assert Path(seen["path"]) == spawned.folder / folder
    assert seen["steps"] == [
        [rank, step // 3, step, "train" if step < 3 else "test"] for rank in (0, 1) for step in range(6)
    ]


def test_the_parent_leaves_no_temporary_file(spawned):
    assert not list((spawned.folder / "tmp").glob("memcallbacks*"))
