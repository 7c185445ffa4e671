"""Plans on a LightningModule and on a fastai Learner, with the tracker confirming the saving."""

import gc

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from memcallbacks import MemoryTrackerCallback, plan_checkpoints
from tests.planning import models
from tests.planning.harness import as_bytes

pytestmark = pytest.mark.parametrize("level", ["module", "op"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(models.stack(nn.Dropout, depth=8, width=64), nn.BatchNorm1d(64))


def weights_of(model):
    return [as_bytes(tensor) for tensor in model.state_dict().values()]


def check(plain, planned, plan):
    (plain_run, plain_weights), (run, weights) = plain, planned
    assert weights == plain_weights
    assert plain_run.peak().peak_bytes == pytest.approx(plan.baseline_peak_bytes, rel=0.01)
    assert run.peak().peak_bytes == pytest.approx(plan.predicted_peak_bytes, rel=0.01)
    assert run.peak().peak_bytes < 0.7 * plain_run.peak().peak_bytes
    assert "recompute" in set(run.ops()["phase"])
    assert "recompute" not in set(plain_run.ops()["phase"])


class Regressor(L.LightningModule):
    """It has no `forward`, so the root is never called."""

    def __init__(self):
        super().__init__()
        self.net = network()

    def loss(self, batch):
        return self.net(batch).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_lightning(level):
    batch = torch.randn(1024, 64)

    def fit(plan=None):
        model, memory = Regressor(), MemoryTrackerCallback(verbose=False)
        if plan:
            plan.apply(model)
        gc.collect()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=[memory], enable_checkpointing=False, **quiet
        )
        trainer.fit(model, DataLoader([batch] * 3, batch_size=None))
        return memory.results, weights_of(model)

    model = Regressor()
    plan = plan_checkpoints(model, model.loss, batch, optimizer=model.configure_optimizers(), level=level)
    del model
    check(fit(), fit(plan), plan)


def test_fastai(level, tmp_path):
    from fastai.basics import DataLoaders, Learner, MSELossFlat
    from fastai.data.load import DataLoader as Loader

    from memcallbacks.fastai import MemoryTrackerCallback as FastaiCallback

    batch = torch.randn(1024, 64), torch.randn(1024, 64)

    def learner():
        loaders = DataLoaders(Loader([batch] * 3, bs=None), Loader([batch], bs=None), device="cpu")
        return Learner(loaders, network(), loss_func=MSELossFlat(), path=tmp_path)

    def fit(plan=None):
        learn, memory = learner(), FastaiCallback(verbose=False)
        if plan:
            plan.apply(learn.model)
        gc.collect()
        with learn.no_logging():
            learn.fit(1, cbs=memory)
        return memory.results, weights_of(learn.model)

    def make_plan(learn):
        def loss(batch):
            learn.pred = learn.model(batch[0])  # a Learner keeps its predictions through the step
            return learn.loss_func(learn.pred, batch[1])

        learn.create_opt()
        plan = plan_checkpoints(learn.model, loss, batch, optimizer=learn.opt, level=level)
        assert not any("grad_avg" in state for state in learn.opt.state.values())
        return plan

    plan = make_plan(learner())
    check(fit(), fit(plan), plan)
