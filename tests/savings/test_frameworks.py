"""The lines of `how` are pasted into each framework's own set-up, and do there what was predicted."""

import gc
import textwrap

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import memcallbacks
from tests.savings import jobs
from tests.trainers import QUIET


def check(fit, expected):
    """`fit(change, how)` returns its run."""
    table = fit(None, "").savings().set_index("change")
    for change in expected:
        gc.collect()
        peak = fit(change, table.at[change, "how"]).peak().peak_bytes
        assert table.at[change, "predicted_peak_bytes"] == pytest.approx(peak, rel=0.1), change
        assert table.at[change, "saving_bytes"] > 0.1 * peak, "or making no change would pass too"


def stack(width=256):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Tanh()) for _ in range(8)))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (2048, ["smaller_batch", "mixed_precision", "checkpointing"]),
        (384, ["early_zero_grad"]),
        (2, ["fused_optimizer"]),
    ],
)
def test_lightning(rows, expected):
    def fit(change, how):
        class Module(L.LightningModule):
            def training_step(self, batch, index):
                return self.net(batch).float().mean()

            def configure_optimizers(self):
                if change == "fused_optimizer":
                    return eval(how, {"torch": torch, "self": self, "lr": 0.001})
                return torch.optim.Adam(self.parameters(), foreach=True)

        if change == "early_zero_grad":
            names = {"Module": Module}
            exec(f"class Module(Module):\n{textwrap.indent(how, '    ')}", names)
            Module = names["Module"]
        model, memory = Module(), memcallbacks.MemoryTrackerCallback(verbose=False)
        model.net, options, size = stack(), {}, rows
        if how.startswith("Trainer"):
            options = eval(how, {"Trainer": dict})
            size = eval(
                how.partition("# with")[2] or "{}", {"DataLoader": lambda _, **o: o, "dataset": None}
            ).get("batch_size", rows)
        if change == "checkpointing":
            exec(how, {"model": model})
        data = DataLoader([torch.ones(256)] * 2 * rows, batch_size=size)
        L.Trainer(max_epochs=1, callbacks=[memory], logger=False, **QUIET, **options).fit(model, data)
        return memory.results

    check(fit, expected)


def test_transformers():
    from memcallbacks.transformers import MemoryTrackerCallback
    from tests.transformers.trainers import trainer

    def fit(change, how):
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        options |= eval(how or "{}", {"TrainingArguments": dict})
        assert options["per_device_train_batch_size"] * options["gradient_accumulation_steps"] == 8
        memory, rows = (
            MemoryTrackerCallback(verbose=False),
            [{"input_ids": [1] * 64, "labels": [1] * 64}] * 16,
        )
        trainer(
            memory, model=jobs.small_llama("cpu", vocabulary=100), given={"train_dataset": rows}, **options
        ).train()
        return memory.results

    check(fit, ["smaller_batch", "checkpointing"])


def test_fastai():
    from fastai.callback.fp16 import MixedPrecision  # noqa: F401  (it patches Learner)
    from fastai.callback.training import GradientAccumulation
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner

    from memcallbacks.fastai import MemoryTrackerCallback

    def fit(change, how):
        rows = [(torch.ones(256), torch.ones(256))] * 2048
        data = DataLoaders.from_dsets(rows, rows[:2], bs=1024, num_workers=0, device="cpu")
        memory = MemoryTrackerCallback(verbose=False)
        learn = Learner(data, stack(), loss_func=nn.MSELoss(), cbs=[memory])
        exec(how, {"learn": learn, "GradientAccumulation": GradientAccumulation})
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
        return memory.results

    check(fit, ["smaller_batch", "checkpointing"])
