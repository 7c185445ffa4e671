"""From two small runs: the largest batch that fits, and where to cut the model for two devices."""

import torch
from torch import nn

import memcallbacks
from memcallbacks import MemoryTracker

model = nn.Sequential(
    *(nn.TransformerEncoderLayer(64, 4, width, batch_first=True) for width in (1024, 512, *[128] * 6))
)
optimizer = torch.optim.AdamW(model.parameters())


def run(batch_size):
    batch = torch.randn(batch_size, 64, 64)
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(2):
            with tracker.step(batch=batch):
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return tracker.results


size = memcallbacks.max_batch_size({2: run(2), 4: run(4)}, budget="128MiB")
print(f"A batch of {size} should peak at {size.predicted_peak_bytes / 2**20:.1f} MiB.")

largest = run(size)
print(largest.peak())
print(memcallbacks.plan_split(largest, n_devices=2))
