"""Train a fastai Learner within a memory budget. The epoch tables show the saving."""

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
from fastai.layers import ResBlock
from torch import nn
from torch.utils.data import TensorDataset

from memcallbacks.fastai import MemoryBudget, MemoryTrackerCallback

data = TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))
blocks = (ResBlock(1, 16, 16) for _ in range(8))
model = nn.Sequential(nn.Conv2d(3, 16, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
loaders = DataLoaders.from_dsets(data, data, bs=32, num_workers=0, device="cpu")
learn = Learner(loaders, model, loss_func=CrossEntropyLossFlat(), cbs=MemoryTrackerCallback(verbose=False))
learn.fit(1)
learn.fit(1, cbs=MemoryBudget("48MiB"))
