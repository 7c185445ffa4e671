"""`~` and symbolic links work wherever a path is taken."""

import os
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

import memcallbacks
from memcallbacks.cli import main
from memcallbacks.errors import UsageError
from tests.importers import samples
from tests.reports.runs import write_run
from tests.store.rows import contents, steps_of
from tests.support import MIB, ROOT


@pytest.fixture(autouse=True)
def home(in_own_folder, tmp_path, monkeypatch):
    """A home that is a link, as on many clusters."""
    (tmp_path / "disk").mkdir()
    (tmp_path / "home").symlink_to("disk")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    yield tmp_path / "disk"
    assert not Path("~").exists()


def link(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(Path(target).absolute())


def test_reading_and_writing_under_the_home(home):
    write_run(home / "run")
    samples.load_trace(samples.trace()).path.rename(home / "trace.json")
    run = memcallbacks.load("~/run")
    written = [
        run.save("~/copy"),
        run.export("~/ops.csv"),
        run.export("~/all", "csv"),
        run.to_html("~/a.html"),
    ]
    assert [path.resolve() for path in written] == [home / n for n in ("copy", "ops.csv", "all", "a.html")]
    assert all(path.exists() for path in written)
    assert memcallbacks.compare("~/copy", "~/trace.json").peak["delta_bytes"][0] == (16 - 36) * MIB
    assert main(["check", "~/run", "--baseline=~/copy"]) == 0
    assert main(["export", "~/run", "--output=~/b.json"]) == 0
    assert (home / "b.json").exists()


def test_a_plan_under_the_home(home):
    plan = memcallbacks.load_plan(ROOT / "tests/planning/stored/v1_module.json")
    plan.save("~/plans/plan.json")
    assert memcallbacks.load_plan("~/plans/plan.json") == plan
    assert (home / "plans/plan.json").exists()


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    run = memcallbacks.load(write_run("~no such user"))
    assert run.export("~ops of run.csv").exists()


@pytest.mark.parametrize(
    ("dirpath", "options", "folder"),
    [
        ("~/mine", lambda: {"logger": False}, "mine"),
        (None, lambda: {"logger": False, "default_root_dir": "~/root"}, "root/memory_logs/version_0"),
        (None, lambda: {"logger": CSVLogger("home", "logs")}, "logs/version_0/memory"),
    ],
)
def test_a_fit_under_the_home(home, dirpath, options, folder):
    memory = memcallbacks.MemoryTrackerCallback(dirpath=dirpath, trace="none", verbose=False)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    limits = {"accelerator": "cpu", "max_steps": 2, "limit_val_batches": 0}
    L.Trainer(callbacks=[memory], **quiet, **limits, **options()).fit(BoringModel())
    assert memory.results.path.resolve() == home / folder
    assert steps_of(memcallbacks.load(f"~/{folder}")) == [0, 1]


@pytest.mark.parametrize(
    "links",
    [
        {"logs": "disk/run"},
        {"logs/version_0/memory": "disk/run"},
        {"logs/version_0": "disk"},
        {"logs/best": "disk/run", "logs/latest": "disk/run"},
        {"logs/run": "disk/run", "logs/gone": "nowhere", "logs/loop": "logs/loop", "logs/up": "logs"},
    ],
    ids=["the run", "in a log folder", "its parent", "two names", "among bad links"],
)
def test_a_link_to_a_run(links):
    write_run("disk/run")
    for name, target in links.items():
        link(name, target)
    assert memcallbacks.load("logs").peak().peak_bytes == 36 * MIB


@pytest.mark.parametrize("moved", ["rank1", "rank1/ops"])
def test_a_link_inside_a_run_is_read_copied_and_not_written_over(moved):
    write_run("run", ranks=2)
    before = sorted(contents("run/rank1").values())
    os.rename(f"run/{moved}", "disk/moved")
    link(f"run/{moved}", "disk/moved")
    run = memcallbacks.load("run")
    assert run.peak().peak_bytes == 37 * MIB
    assert sorted(contents(run.save("copy") / "rank1").values()) == before
    with pytest.raises(UsageError, match="part of the run"):
        run.export("run/rank1/ops/000000000.parquet")
