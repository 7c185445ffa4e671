"""Planning runs the user's step several times, and nothing shows it afterwards."""

import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from memcallbacks import MemoryBudget
from tests.budget.fits import Speller, adapters, batches, fastai_fit, lightning_fit, outcome, transformers_fit
from tests.budget.test_budget import BUDGET, GROWING


class Meter:
    def __init__(self):
        self.count, self.total, self.seen = 0, torch.zeros(()), np.zeros(2)

    def update(self, loss):
        self.count += 1
        self.total += loss.detach()
        self.seen[0] += 1

    def facts(self):
        return self.count, float(self.total), self.seen.tolist()


class Chatty(Speller):
    def __init__(self):
        super().__init__()
        self.metric, self.loose = SumMetric(), {"sum": SumMetric()}
        self.meter, self.history, self.own = Meter(), defaultdict(list), random.Random(0)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch)["loss"] * (self.own.random() + random.random() + np.random.rand())
        for metric in (self.metric, self.loose["sum"], self.meter):
            metric.update(loss.detach())
        self.history["lengths"].append(batch.shape[1])
        self.log_dict({"mean": loss, "sum": self.metric}, on_epoch=True)
        self.logger.log_metrics({"direct": batch_idx}, self.global_step)
        return loss


def test_lightning():
    def fit(name, *callbacks):
        logger, updates = CSVLogger(name), []
        model, _, trainer = lightning_fit(
            [*callbacks], [], model=Chatty(), logger=logger, log_every_n_steps=1, max_epochs=2
        )
        loader = DataLoader(batches(GROWING), batch_size=None, shuffle=True)
        with register_optimizer_step_pre_hook(
            lambda optimizer, *_: updates.append(optimizer.param_groups[0]["lr"])
        ):
            state = outcome(model, lambda: trainer.fit(model, loader), None).state
        logged = Path(logger.log_dir, "metrics.csv").read_text()
        kept = float(model.loose["sum"].compute()), model.meter.facts(), model.history
        return state, logged, kept, updates, trainer.lr_scheduler_configs[0].scheduler.state_dict()

    assert fit("kept", budget := MemoryBudget(BUDGET)) == fit("plain")
    assert budget.plan


def test_fastai():
    from fastai.callback.core import Callback
    from fastai.callback.schedule import ParamScheduler, SchedLin

    class Noisy(Callback):
        def before_fit(self):
            self.meter, self.batches = Meter(), 0

        def before_batch(self):
            self.batches += 1

        def after_pred(self):
            self.learn.pred = self.pred + torch.randn_like(self.pred)

        def after_loss(self):
            self.meter.update(self.loss)

    def fit(*callbacks):
        model, run, learn = fastai_fit(
            [Noisy(), ParamScheduler({"lr": SchedLin(0.1, 0)}), *callbacks], GROWING
        )
        state, recorder = outcome(model, run, learn).state, learn.recorder
        return state, learn.noisy.meter.facts(), learn.noisy.batches, recorder.lrs, recorder.losses

    assert fit(budget := adapters("fastai").MemoryBudget(BUDGET)) == fit()
    assert budget.plan


def test_transformers():
    def fit(*callbacks):
        model, run, trainer = transformers_fit([*callbacks], GROWING, accumulation=2)
        trainer.metrics, compute = defaultdict(list), trainer.compute_loss

        def compute_loss(model, inputs, **options):  # as TRL's trainers do
            trainer.metrics["tokens"].append(inputs.pop("count"))
            trainer.log({"own": 1.0})
            return compute(model, inputs, **options)

        for row in trainer.train_dataset:
            row["count"] = row["input_ids"].numel()
        trainer.compute_loss = compute_loss
        state = outcome(model, run, trainer).state
        return state, trainer.metrics, trainer.state.log_history[:-1], trainer.state.total_flos

    assert fit(budget := adapters("transformers").MemoryBudget(BUDGET)) == fit()
    assert budget.plan
