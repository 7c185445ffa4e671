"""Runs at fsspec URLs, on its in-memory file system."""

import os
import tempfile
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import CSVLogger

import memcallbacks
from memcallbacks.errors import MemcallbacksWarning
from memcallbacks.run import open_data
from memcallbacks.store.folder_data import FolderData
from tests.store.rows import step_row, steps_of, write_run


@pytest.fixture(autouse=True)
def bucket(in_own_folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    files = fsspec.filesystem("memory")
    files.makedirs("/bucket", exist_ok=True)
    yield files
    files.rm("/bucket", recursive=True)


class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 4))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(epochs, ckpt_path=None, dirpath=None, **options):
    memory = memcallbacks.MemoryTrackerCallback(dirpath=dirpath, verbose=False)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = L.Trainer(max_epochs=epochs, callbacks=[memory], **quiet, **options)
    trainer.fit(Lit(), ckpt_path=ckpt_path)
    return trainer, memory.results


@pytest.mark.parametrize(
    ("options", "url"),
    [
        (lambda: {"logger": False}, "memory://bucket/memory_logs/version_0"),
        (lambda: {"logger": CSVLogger("memory://bucket")}, "memory://bucket/lightning_logs/version_0/memory"),
        (lambda: {"logger": False, "dirpath": "memory://bucket/mine/"}, "memory://bucket/mine"),
    ],
)
def test_a_remote_root_and_a_fit_that_resumes_there(options, url):
    trainer, results = fit(1, default_root_dir="memory://bucket", **options())
    assert results.path == url
    for run in (results, memcallbacks.load(url), memcallbacks.load("memory://bucket")):
        assert steps_of(run) == [0, 1]
        assert run.modules().set_index("module").loc["layer", "parameter_bytes"] == 4 * (16 + 4)
    checkpoint = trainer.checkpoint_callback.best_model_path
    _, resumed = fit(2, checkpoint, default_root_dir="memory://bucket", **options())
    assert steps_of(memcallbacks.load(resumed.path)) == [0, 1, 2, 3]
    assert not [name for name in os.listdir() if name.startswith(("memcallbacks", "memory"))]


def test_uploads_come_at_epoch_ends_and_results_do_not_wait_for_them(bucket):
    directory, writer = write_run("memory://bucket/run", steps=2, close=False)
    remote = memcallbacks.load("memory://bucket/run")
    assert (steps_of(remote), remote.status) == ([], {0: "running"})
    own = directory.data()
    assert len(own.log("steps", 0)) == 2
    writer.end_epoch()
    assert steps_of(remote) == [0, 1]
    writer.close("finished")
    assert bucket.ls("/bucket/run/rank0/steps", detail=False) == ["/bucket/run/rank0/steps/000000000.parquet"]
    assert (len(own.log("steps", 0)), remote.status) == (2, {0: "finished"})


def test_a_long_epoch_is_uploaded_as_it_goes(monkeypatch):
    monkeypatch.setattr("memcallbacks.store.upload.UPLOAD_EVERY_S", 0)
    _, writer = write_run("memory://bucket/run", steps=2, close=False)
    assert steps_of(memcallbacks.load("memory://bucket/run")) == [0, 1]
    writer.close("finished")


def fake_outage(*_, **__):
    raise RuntimeError("no route")


def test_an_outage_warns_once_and_loses_nothing(monkeypatch):
    directory, writer = write_run("memory://bucket/run", steps=2, close=False)
    with monkeypatch.context() as patch, pytest.warns(MemcallbacksWarning, match="stays in") as caught:
        for call in ("_open", "cat_file", "ls"):
            patch.setattr(MemoryFileSystem, call, fake_outage)
        writer.end_epoch()
        writer.append("steps", [step_row(2)])
        writer.close("finished")
        assert len(directory.data().log("steps", 0)) == 3
    assert len(caught) == 1
    assert steps_of(memcallbacks.load(writer.path.parent)) == [0, 1, 2]
    write_run("memory://bucket/run", steps=1, directory=directory)
    assert steps_of(memcallbacks.load("memory://bucket/run")) == [0, 1, 2, 3]


def test_a_protocol_that_is_not_installed_falls_back_to_a_local_folder():
    with pytest.warns(MemcallbacksWarning, match="cannot write to nosuch://run"):
        directory, _ = write_run("nosuch://run")
    assert steps_of(memcallbacks.load(directory.folder)) == list(range(5))


def test_two_runs_at_one_url_and_saving_both_ways():
    write_run("memory://bucket/run")
    assert write_run("memory://bucket/run", steps=2)[0].folder == "memory://bucket/run_1"
    local = memcallbacks.load("memory://bucket/run").save("local")
    assert steps_of(memcallbacks.load(memcallbacks.load(local).save("memory://bucket/copy"))) == list(
        range(5)
    )
    assert steps_of(memcallbacks.load(Path(local).absolute().as_uri())) == list(range(5))


def test_a_rank_that_finishes_during_a_question_is_not_called_killed(monkeypatch):
    _, writer = write_run("memory://bucket/run", close=False)
    view = open_data("memory://bucket/run").view()
    assert view.status(0) == "running"
    writer.close("finished")
    monkeypatch.setattr(FolderData, "_is_alive", lambda *_: False)
    assert view.status(0) == "finished"
