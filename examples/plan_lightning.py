"""Fit a Lightning transformer into a budget, planning from batches small enough to run without a plan."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

import memcallbacks


class Encoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(6))
        )

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


model = Encoder()
batch = torch.randn(16, 64, 64)

plan = memcallbacks.plan_checkpoints(
    model,
    model.loss,
    batch,
    budget="32MiB",
    optimizer=model.configure_optimizers(),
    probe_batches=[batch[:2], batch[:4]],
)
print(plan)
plan.save("plan.json")

memory = memcallbacks.MemoryTrackerCallback(verbose=False)
trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[memory], enable_checkpointing=False)
with memcallbacks.load_plan("plan.json").apply(model):
    trainer.fit(model, DataLoader([batch] * 3, batch_size=None))
print(memory.results.peak())
