"""Training that has no leak. Each run moves its levels by several MiB, so that a detector could err."""

import copy
import random
from collections import deque
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from memcallbacks import MemoryTracker

WIDTH = 384
RUNS = {}


def healthy(run=None, **variants):
    """Register a run, or one for each variant of its keywords."""
    if run is None:
        return partial(healthy, **variants)
    for name, keywords in variants.items() or [("", {})]:
        RUNS[f"{run.__name__} {name}".strip()] = partial(run, **keywords)
    return run


def layers(depth=2, width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def convolutions():
    stem = nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU()
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))


def loop(
    model,
    loss_of=None,
    *,
    batch=lambda step: torch.randn(8, WIDTH),
    epochs=5,
    steps=8,
    optimizer=None,
    before=lambda step: None,
    after=lambda step: None,
    each_epoch=lambda tracker: None,
    accumulate=1,
    marks_epochs=True,
    hands_batch=False,
):
    """`before` and `after` run around each step, and `loss_of(inputs, step)` in it."""
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    with MemoryTracker(model, optimizer) as tracker:
        for epoch in range(epochs):
            with tracker.epoch() if marks_epochs else nullcontext():
                for step in range(epoch * steps, (epoch + 1) * steps):
                    before(step)
                    inputs = batch(step)
                    with tracker.step(batch=inputs if hands_batch else None):
                        loss = loss_of(inputs, step) if loss_of else model(inputs).square().mean()
                        loss.backward()
                        if (step + 1) % accumulate == 0:
                            optimizer.step()
                            optimizer.zero_grad()
                    after(step)
                each_epoch(tracker)
    return tracker.results


# Models and methods


@healthy
def cnn_with_validation():
    model = convolutions()

    def validate(tracker):
        outputs = []
        for _ in range(4):
            with tracker.step("val"), torch.no_grad():
                model.last_batch = torch.randn(32, 3, 64, 64)
                outputs.append(model[:3](model.last_batch[:4]))

    return loop(model, batch=lambda step: torch.randn(4, 3, 32, 32), each_epoch=validate)


@healthy
def rnn_with_truncated_backpropagation():
    model = nn.GRU(128, 256)
    model.hidden = None

    def loss_of(inputs, step):
        outputs, hidden = model(inputs, None if step % 8 == 0 else model.hidden)
        model.hidden = hidden.detach()
        return outputs.square().mean()

    return loop(model, loss_of, batch=lambda step: torch.randn(4, 32, 128))


@healthy(unseen={}, handed_over={"hands_batch": True})
def transformer_with_random_lengths(**options):
    model = nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True)
    return loop(model, batch=lambda step: torch.randn(24, random.randint(4, 80), 64), **options)


@healthy
def gan_whose_critic_starts_late():
    models = nn.ModuleList([layers(), layers()])
    making, judging = (torch.optim.Adam(model.parameters()) for model in models)
    with MemoryTracker(list(models), [making, judging]) as tracker:
        for step in range(36):
            with tracker.step():
                making.zero_grad()
                fake = models[0](torch.randn(64, WIDTH))
                (fake if step < 16 else models[1](fake)).mean().backward()
                making.step()
                if step >= 16:
                    judging.zero_grad()
                    models[1](torch.cat([fake.detach(), torch.randn(64, WIDTH)])).mean().backward()
                    judging.step()
    return tracker.results


@healthy
def weight_average_that_starts_late():
    model, averaged = layers(4), []

    def average(step):
        if step == 20:
            averaged.append(AveragedModel(model))
        if step >= 20:
            averaged[0].update_parameters(model)

    return loop(model, after=average)


@healthy(best={"count": 1}, last_three={"count": 3})
def checkpoints_kept_in_memory(count):
    model, kept = layers(4), []

    def keep(tracker):
        kept.append(copy.deepcopy(model.state_dict()))
        del kept[:-count]

    return loop(model, each_epoch=keep, epochs=7, steps=6)


@healthy
def accumulated_gradients():
    return loop(layers(4), accumulate=6, steps=9)


@healthy
def checkpointed_layers():
    model = layers(4)
    return loop(
        model,
        lambda inputs, step: checkpoint(model, inputs, use_reentrant=False).mean(),
        batch=lambda step: torch.randn(128, WIDTH),
    )


@healthy
def sparse_embeddings():
    model = nn.Embedding(4096, 256, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    return loop(model, batch=lambda step: torch.randint(64 * step + 64, (1024,)), optimizer=optimizer)


@healthy
def lazy_heads_that_are_first_used_late():
    model = nn.ModuleList(nn.LazyLinear(1024) for _ in range(5))
    return loop(model, lambda inputs, step: model[step // 8](inputs).mean())


@healthy
def lbfgs_whose_history_fills():
    model, inputs, targets = layers(), torch.randn(64, WIDTH), torch.randn(64, WIDTH)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1, tolerance_change=0, tolerance_grad=0)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs), targets, reduction="sum")
        loss.backward()
        return loss

    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(24):
            with tracker.step():
                optimizer.step(closure)
    return tracker.results


@healthy
def metrics_of_each_epoch():
    model, history = layers(), []
    return loop(model, each_epoch=lambda tracker: history.append(torch.zeros(100, 100)), epochs=12, steps=3)


# What grows for a while


@healthy(
    by_epoch={"every": 6, "epochs": 8, "steps": 6},
    by_step={"every": 1, "depth": 24, "epochs": 1, "steps": 24},
    with_no_epochs={"every": 7, "marks_epochs": False},
    once={"every": 20, "depth": 2},
)
def unfreezing(every, depth=8, **options):
    model = layers(depth).requires_grad_(False)
    return loop(model, before=lambda step: model[-1 - step // every].requires_grad_(True), **options)


@healthy(
    by_epoch={"rows": lambda step: 256 * (1 + step // 8)},
    doubling={"rows": lambda step: 128 << step // 8, "hands_batch": True},
    by_step={"rows": lambda step: 32 * (1 + step), "marks_epochs": False},
)
def growing_batches(rows, **options):
    return loop(nn.Linear(WIDTH, 16), batch=lambda step: torch.randn(rows(step), WIDTH), **options)


@healthy
def growing_batches_that_are_joined_and_kept():
    model = layers()

    def loss_of(inputs, step):
        model.views = torch.cat([inputs, -inputs])
        model.features = model(model.views).detach()
        return model(model.views).mean()

    return loop(model, loss_of, batch=lambda step: torch.randn(128 * (1 + step // 8), WIDTH))


@healthy
def length_curriculum():
    model = nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True)
    return loop(model, batch=lambda step: torch.randn(16, 8 + 2 * step + random.randint(0, 8), 64))


@healthy
def progressive_resizing_inside_the_step():
    model = convolutions()
    return loop(
        model,
        lambda inputs, step: model(F.interpolate(inputs, 16 * (1 + step // 8))).mean(),
        batch=lambda step: torch.randn(4, 3, 16, 16),
        hands_batch=True,
    )


@healthy
def preallocated_tensor():
    bank = torch.empty(40, 256, 256)
    return loop(layers(), after=lambda step: bank[step].fill_(1))


@healthy
def queue_that_is_not_full_yet():
    queue = deque(maxlen=1000)
    return loop(layers(), after=lambda step: queue.append(torch.ones(256, 256)))


@healthy(
    of_16={"key": lambda step: random.randrange(16), "steps": 12},
    at_odd_times={"key": lambda step: sum(step >= at for at in (5, 8, 26, 35)), "marks_epochs": False},
    of_two={"key": lambda step: step >= 20},
)
def cache_with_few_keys(key, **options):
    cache = {}
    return loop(layers(), after=lambda step: cache.setdefault(key(step), torch.ones(1024, 512)), **options)


# Trainers


def lightning_fit(network, batches, *callbacks, **options):
    import lightning as L

    from memcallbacks import MemoryTrackerCallback
    from tests.trainers import trainer

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head, self.outputs = network, nn.LazyLinear(2), []
            self(batches(0)[0])

        def forward(self, inputs):
            return self.head(self.backbone(inputs))

        def training_step(self, batch):
            return self(batch).square().mean()

        def validation_step(self, batch):
            self.outputs.append(self.backbone(batch))

        def on_validation_epoch_end(self):
            self.log("mean", torch.cat(self.outputs).mean())
            self.outputs.clear()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(batches(self.current_epoch), None)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(batches(0)[:3], None)

        def configure_optimizers(self):
            return torch.optim.Adam(each for each in self.parameters() if each.requires_grad)

    memory = MemoryTrackerCallback(verbose=False)
    trainer(memory, *callbacks, **{"max_epochs": 5} | options).fit(Module())
    return memory.results


def rows(epoch):
    return [torch.randn(128, WIDTH)] * 6


@healthy
def lightning_backbone_finetuning():
    from lightning.pytorch.callbacks import BackboneFinetuning

    return lightning_fit(layers(4), rows, BackboneFinetuning(2), num_sanity_val_steps=2)


@healthy
def lightning_weight_averaging():
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    return lightning_fit(layers(4), rows, StochasticWeightAveraging(0.01, 2), accumulate_grad_batches=4)


@healthy
def lightning_progressive_resizing():
    def images(epoch):
        return [torch.randn(8, 3, 32 * (1 + epoch), 64)] * 6

    return lightning_fit(convolutions(), images, reload_dataloaders_every_n_epochs=1)


@healthy
def fastai_unfreezing():
    from fastai.basics import Callback, DataLoaders, Learner

    from memcallbacks.fastai import MemoryTrackerCallback

    class Unfreeze(Callback):
        def before_epoch(self):
            self.learn.opt.freeze_to(-1 - self.epoch)

    data = [(torch.randn(WIDTH), torch.randn(WIDTH)) for _ in range(48)]
    loaders = DataLoaders.from_dsets(data, data[:16], bs=8, num_workers=0, device="cpu")
    memory = MemoryTrackerCallback(verbose=False)
    groups = lambda model: [list(layer.parameters()) for layer in model]  # noqa: E731
    Learner(loaders, layers(7), nn.MSELoss(), splitter=groups, cbs=[Unfreeze(), memory]).fit(6)
    return memory.results


@healthy
def transformers_lora_with_random_lengths():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    from memcallbacks.transformers import MemoryTrackerCallback
    from tests.transformers.trainers import trainer

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
    model = get_peft_model(model, LoraConfig(r=32, target_modules="all-linear"))
    texts = [torch.randint(4096, (random.randint(8, 160),)).tolist() for _ in range(8)]
    data = [{"input_ids": text, "labels": text} for text in texts]
    memory = MemoryTrackerCallback(verbose=False)
    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "eval_strategy": "epoch"}
    given = {"train_dataset": data, "eval_dataset": data[:2]}
    options |= {"num_train_epochs": 5, "gradient_accumulation_steps": 4}
    trainer(memory, model=model, given=given, **options).train()
    return memory.results
