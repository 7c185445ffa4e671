"""Train a small convolutional net on scikit-learn's digits under fastai, with memory in the epoch table."""

import torch
from fastai.callback import schedule  # noqa: F401  (adds fit_one_cycle)
from fastai.data.core import DataLoaders
from fastai.layers import ConvLayer
from fastai.learner import Learner
from fastai.metrics import accuracy
from sklearn.datasets import load_digits
from torch import nn

from memcallbacks.fastai import MemoryTrackerCallback

if __name__ == "__main__":
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16).float().unsqueeze(1)
    pairs = list(zip(images, torch.tensor(digits.target), strict=True))
    dls = DataLoaders.from_dsets(pairs[:1400], pairs[1400:], bs=64, num_workers=0)
    model = nn.Sequential(
        nn.Upsample(16, mode="bilinear"),
        ConvLayer(1, 16),
        ConvLayer(16, 32, stride=2),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )

    learn = Learner(
        dls, model, loss_func=nn.CrossEntropyLoss(), metrics=accuracy, cbs=MemoryTrackerCallback()
    )
    learn.fit_one_cycle(3, 3e-3)

    # Why the first epoch keeps more than the others: its first step makes gradients and optimizer state.
    run = learn.memory_tracker.results
    before, after = (run.breakdown(at, step=0).set_index("category")["size_bytes"] for at in ("start", "end"))
    print("\nLeft behind by the first step:")
    for category, size in (after - before).nlargest(2).items():
        print(f"  {category:<10} {size / 2**20:.1f} MiB")
