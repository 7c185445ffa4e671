"""The same small language model under each framework, and a fit's outcome."""

import gc
from importlib import import_module
from typing import NamedTuple

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import memcallbacks
from tests.planning.harness import seed_all, state_of
from tests.trainers import QUIET

VOCABULARY, ROWS = 32, 4


class Attention(nn.Module):
    """Written out, so that its memory grows as the square of the length."""

    def __init__(self):
        super().__init__()
        self.norm, self.project, self.drop = nn.LayerNorm(16), nn.Linear(16, 48), nn.Dropout(0.1)

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        return x + self.drop((query @ key.mT).softmax(-1)) @ value


def network(depth=6):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, 16), *(Attention() for _ in range(depth)), nn.Linear(16, VOCABULARY)
    )


def token_loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def batches(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(VOCABULARY, (ROWS, length), generator=generator) for length in lengths]


class Speller(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        loss = token_loss(self.net(batch), batch)
        self.log("loss", loss)
        return {"loss": loss}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]


def lightning_fit(callbacks, lengths, accumulation=1, model=None, resume=None, **options):
    model = Speller() if model is None else model
    options = QUIET | {"max_epochs": 1, "logger": False, "accumulate_grad_batches": accumulation} | options
    trainer = L.Trainer(callbacks=callbacks, **options)
    return (
        model,
        lambda: trainer.fit(model, DataLoader(batches(lengths), batch_size=None), ckpt_path=resume),
        trainer,
    )


def fastai_fit(callbacks, lengths, accumulation=1):
    from fastai.basics import DataLoaders, Learner
    from fastai.callback.training import GradientAccumulation
    from fastai.data.load import DataLoader as Loader

    pairs = [(batch, batch) for batch in batches(lengths)]
    loaders = DataLoaders(Loader(pairs, bs=None), Loader(pairs[:1], bs=None), device="cpu")
    learn = Learner(
        loaders, network(), loss_func=token_loss, cbs=[GradientAccumulation(ROWS * accumulation), *callbacks]
    )
    return learn.model, lambda: learn.fit(1), learn


def transformers_fit(callbacks, lengths, accumulation=1, resume=None, **options):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer

    from tests.transformers.trainers import arguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=VOCABULARY, attention_dropout=0.1, attn_implementation="eager", **sizes)
    model, data = LlamaForCausalLM(config), [{"input_ids": each, "labels": each} for each in batches(lengths)]

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return DataLoader(data, batch_size=None)

    given = arguments(gradient_accumulation_steps=accumulation, logging_steps=1, **options)
    trainer = InOrder(model, given, train_dataset=data, callbacks=callbacks)
    return model, lambda: trainer.train(resume), trainer


FITS = {"lightning": lightning_fit, "fastai": fastai_fit, "transformers": transformers_fit}


def adapters(framework):
    return memcallbacks if framework == "lightning" else import_module(f"memcallbacks.{framework}")


class Outcome(NamedTuple):
    state: dict
    peak_bytes: int


def outcome(model, fit, _):
    """All that a fit leaves, and the highest level of the whole of it, planning included."""
    gc.collect()
    seed_all()
    with memcallbacks.MemoryTracker(trace="none") as tracker:
        fit()
    assert not any("forward" in vars(module) for module in model.modules())
    return Outcome(state_of(model), tracker.results.peak().peak_bytes)
