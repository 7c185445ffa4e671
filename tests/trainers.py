"""Small Lightning jobs."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.jobs import small_net
from tests.support import MIB

QUIET = {
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}


def loader(batches=4, **options):
    data = torch.randn(batches * 8, 64, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(data), batch_size=8, **options)


def module_class(package=L):
    class Regressor(package.LightningModule):
        """`spike(module, batch_idx)` gives the MiB that a training step takes for a moment."""

        def __init__(self, spike=None):
            super().__init__()
            self.net, self.spike = small_net(), spike

        def forward(self, batch):
            return self.net(batch[0]).square().mean()

        def training_step(self, batch, batch_idx):
            if self.spike:
                torch.empty(self.spike(self, batch_idx) * MIB, dtype=torch.uint8)
            loss = self(batch)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val_loss", self(batch))

        def test_step(self, batch, batch_idx):
            self.log("test_loss", self(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Regressor


Regressor = module_class()
Regressor.__qualname__ = "Regressor"  # so that it can be pickled


def trainer(*callbacks, package=L, **options):
    defaults = {"max_epochs": 2, "logger": False, "num_sanity_val_steps": 0, "log_every_n_steps": 1}
    return package.Trainer(callbacks=list(callbacks), **{**QUIET, **defaults, **options})
