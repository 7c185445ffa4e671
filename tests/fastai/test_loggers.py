import json
import struct
from pathlib import Path

import pytest
from fastai.callback.tensorboard import TensorBoardCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from memcallbacks.fastai import MemoryTrackerCallback
from tests.fastai.learners import AN_EPOCH, At, learner, stages, table
from tests.support import MIB


def test_tensorboard():
    # With `log_preds`, TensorBoardCallback runs a batch like this one after each epoch.
    extra = At("after_epoch", lambda learn: learn.one_batch(0, learn.dls.valid.one_batch()), order=52)
    learn = learner(TensorBoardCallback("board", log_preds=False), MemoryTrackerCallback(), extra)
    learn.fit(2)
    run, events = learn.memory_tracker.results, EventAccumulator("board").Reload()

    def curve(tag):
        return {event.step: event.value for event in events.Scalars(tag)}

    assert stages(learn.memory_tracker) == AN_EPOCH * 2
    assert run.path == Path("board/memory").absolute()
    peaks = run.steps().query("stage == 'train'")["peak_bytes"] / MIB
    assert curve("memory/train/peak_mib") == pytest.approx(dict(zip(curve("lr_0"), peaks, strict=True)))
    assert list(curve("memory/val/peak_mib")) == list(curve("memory/val/epoch_peak_mib")) == [3, 6]
    assert [image.step for image in events.Images("memory/op_timeline")] == [6]
    for name in ("accuracy", "cpu_peaked_mib", "peak_mib"):
        assert list(curve(name).values()) == pytest.approx([row[name] for row in table(learn)])


def wandb_history(folder):
    """An offline run is a LevelDB log: blocks of 32 KiB, of chunks whose kinds 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    log = next(Path(folder).glob("*.wandb")).read_bytes()
    position, record = 7, b""
    while position + 7 <= len(log):
        if (left := -position % 2**15) < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", log, position)
        record += log[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb(tmp_path, monkeypatch):
    import wandb
    from fastai.callback.wandb import WandbCallback

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True)
    learn = learner(WandbCallback(log_preds=False), MemoryTrackerCallback())
    learn.gather_args = dict  # in fastai 2.8.12 WandbCallback cannot format its own configuration
    try:
        with wandb.init(settings=settings) as offline:
            learn.fit(2)
    finally:
        wandb.teardown()

    history = list(wandb_history(Path(offline.dir).parent))
    assert any(key.startswith("memory/top_ops") for row in history for key in row)
    peaks = learn.memory_tracker.results.steps().query("stage == 'train'")["peak_bytes"] / MIB
    assert [row["memory/train/peak_mib"] for row in history if "raw_loss" in row] == list(peaks)
    assert [row["peak_mib"] for row in history if "accuracy" in row] == [
        row["peak_mib"] for row in table(learn)
    ]
