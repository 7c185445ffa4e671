"""Train a Lightning transformer within a memory budget, on sequences of changing length."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from memcallbacks import MemoryBudget, MemoryTrackerCallback


class Encoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(6))
        )

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


batches = [torch.randn(16, length, 64) for length in (24, 48, 32, 80, 64)]
memory = MemoryTrackerCallback(verbose=False)
trainer = L.Trainer(
    accelerator="cpu",
    max_epochs=1,
    callbacks=[MemoryBudget("32MiB"), memory],
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Encoder(), DataLoader(batches, batch_size=None))
print(memory.results.peak())
