"""Leaks and out-of-memory errors under real Lightning and fastai trainers."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import CatMetric

from memcallbacks import MemcallbacksWarning, MemoryTrackerCallback
from tests.training import HIDDEN_BYTES, WIDTH, Net, alarms, found, line_of

TOO_MANY = 2**60


class Module(L.LightningModule):
    def __init__(self, fault=None):
        super().__init__()
        self.net, self.fault = Net(), fault
        self.outputs, self.metric = [], CatMetric(nan_strategy="ignore")

    def training_step(self, batch):
        loss = self.net(batch)
        self.log("loss", loss, on_epoch=True, batch_size=1)
        if self.fault == "oom" and self.global_step == 5:
            torch.empty(TOO_MANY, dtype=torch.uint8)  # too much
        return loss

    def validation_step(self, batch):
        self.net(batch)
        if self.fault == "metric":
            self.metric.update(self.net.hidden)
        self.outputs.append(self.net.hidden.clone())

    def on_validation_epoch_end(self):
        self.outputs.clear()

    def predict_step(self, batch):
        return batch * 2

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Totals(L.Callback):
    total = 0

    def on_before_backward(self, trainer, module, loss):
        self.total = self.total + loss


def loader(batches):
    return DataLoader([torch.randn(WIDTH, WIDTH) for _ in range(batches)], batch_size=None)


def fit(module, *callbacks, memory=None, epochs=3):
    memory = memory or MemoryTrackerCallback(verbose=False)
    trainer = L.Trainer(
        callbacks=[*callbacks, memory],
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader(8), loader(6))
    return memory.results, trainer


def test_outputs_that_validation_clears_and_predictions_are_no_leak():
    run, trainer = fit(module := Module())
    kept = found(run, "accumulation")
    assert (kept.holder, kept.size_bytes) == ("self.outputs", 6 * HIDDEN_BYTES)
    trainer.predict(module, loader(20))
    assert alarms(run) == []


class Hoarder(Module):
    def on_after_backward(self):
        self.outputs.append(self.net.hidden)

    def validation_step(self, batch):
        pass

    def on_validation_epoch_end(self):
        pass

    def predict_step(self, batch):
        self.outputs.append(batch + 1)

    def on_predict_end(self):
        self.outputs.clear()


def test_predicting_does_not_erase_a_leak_of_the_fit():
    with pytest.warns(MemcallbacksWarning, match="leaking"):
        run, trainer = fit(module := Hoarder())
    trainer.predict(module, loader(20), return_predictions=False)
    leak = found(run, "leak")
    assert (leak.holder, leak.size_bytes) == ("self.outputs", 3 * 8 * HIDDEN_BYTES)


def test_a_metric_that_is_never_reset():
    with pytest.warns(MemcallbacksWarning, match="leaking"):
        leak = found(fit(Module("metric"))[0], "leak")
    assert (leak.holder, leak.size_bytes) == ("self.metric.value", (2 + 3 * 6) * HIDDEN_BYTES)
    assert "reset()" in leak.advice


def test_a_running_total_in_a_callback():
    with pytest.warns(MemcallbacksWarning, match="leaking"):
        leak = found(fit(Module(), Totals())[0], "leak")
    assert leak.holder.endswith(".total")


class Snapshots(L.Callback):
    def __init__(self):
        self.kept = []

    def on_train_epoch_end(self, trainer, module):
        self.kept.append(torch.ones(4 * WIDTH, 4 * WIDTH))


def test_a_snapshot_that_a_callback_keeps_in_each_epoch():
    with pytest.warns(MemcallbacksWarning, match="one 4.0 MiB tensor an epoch"):
        leak = found(fit(Module(), Snapshots(), epochs=4)[0], "leak")
    assert leak.holder.endswith(".kept")
    assert "since step 15 (epoch 0)" in leak.message  # after 2 sanity, 8 training and 6 validation steps


def test_out_of_memory_under_lightning(capsys):
    memory = MemoryTrackerCallback()
    with pytest.raises(RuntimeError, match="allocate"):
        fit(Module("oom"), memory=memory)
    report = memory.results.oom
    assert (report.step, report.phase, report.requested_bytes) == (2 + 5, "forward", TOO_MANY)
    assert "# too much" in line_of(report.source)
    assert capsys.readouterr().err.count("Out of memory on cpu") == 1


def learn(model, *callbacks):
    basics = pytest.importorskip("fastai.basics")
    from memcallbacks.fastai import MemoryTrackerCallback

    data = TensorDataset(torch.randn(8 * WIDTH, WIDTH), torch.randn(8 * WIDTH, 1))
    loaders = basics.DataLoaders(DataLoader(data, WIDTH), DataLoader(data, WIDTH), device="cpu")
    memory = MemoryTrackerCallback(verbose=False)
    return basics.Learner(loaders, model, nn.MSELoss(), cbs=[*callbacks, memory]), memory


def test_a_healthy_fastai_fit_and_one_whose_callback_keeps_its_losses():
    learner, memory = learn(nn.Linear(WIDTH, 1))
    learner.fit(3)
    assert memory.results.findings().empty

    from fastai.basics import Callback

    class Keep(Callback):
        def after_backward(self):
            vars(self).setdefault("kept", []).append(self.learn.loss)

    learner, memory = learn(nn.Linear(WIDTH, 1), Keep())
    with pytest.warns(MemcallbacksWarning, match="leaking"):
        learner.fit(3)
    assert found(memory.results, "leak").holder == "learner.keep.kept"


def test_out_of_memory_under_fastai():
    learner, memory = learn(nn.Sequential(nn.Linear(WIDTH, 1), nn.ConstantPad1d((0, 2**50 - 1), 0)))
    with pytest.raises(RuntimeError, match="allocate"):
        learner.fit(1)
    report = memory.results.oom
    assert (report.step, report.phase, report.module) == (0, "forward", "1")
    assert report.requested_bytes == WIDTH * 2**50 * 4
