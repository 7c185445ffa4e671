"""Train a small convolutional net on scikit-learn's digits under Lightning, and see where its memory goes."""

import logging
import warnings

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

from memcallbacks import MemoryTrackerCallback


def block(channels_in, channels_out):
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    )


class DigitNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.block1 = block(1, 16)
        self.block2 = block(16, 32)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 8 * 8, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images):
        features = self.block1(F.interpolate(images, size=32, mode="bilinear"))
        features = self.block2(features)
        return self.head(features)

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("val_accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    # Lightning's advice on hardware and loader workers would bury the summary.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    torch.manual_seed(0)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target))
    train, val = random_split(data, [0.8, 0.2])

    memory = MemoryTrackerCallback()
    trainer = L.Trainer(
        callbacks=[memory],
        max_epochs=3,
        devices=1,
        log_every_n_steps=5,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(DigitNet(), DataLoader(train, batch_size=64, shuffle=True), DataLoader(val, batch_size=64))

    print(f"\nValidation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")
    print(f"Memory curves: tensorboard --logdir {trainer.logger.log_dir}")
