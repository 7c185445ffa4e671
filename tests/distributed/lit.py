"""The same model under Lightning."""

import gc

import lightning as L
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.distributed.models import Net, batch_of, tell, weights_of
from tests.support import hide_heap

STEPS = 3

hide_heap()


class Lit(L.LightningModule):
    def __init__(self, checkpointing, name):
        super().__init__()
        net = Net(checkpointing)
        self.blocks, self.head, self.checkpointing, self.name = net.blocks, net.head, checkpointing, name

    def configure_model(self):
        if getattr(self, "device_mesh", None) is not None:
            for unit in (*self.blocks, self.head):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, _, batch_idx):
        return Net.forward(self, batch_of(self.global_rank, batch_idx)).square().mean()

    test_step = training_step

    def train_dataloader(self):
        return DataLoader(range(STEPS))

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_fit_start(self):
        gc.collect()

    def on_train_end(self):
        tell(self.name, self.global_rank, weights=weights_of(self))


def trainer(strategy, *callbacks, **options):
    defaults = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    return L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        callbacks=list(callbacks),
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )
