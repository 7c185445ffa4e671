"""A dense 3D network that recomputes its `cat` and keeps its convolutions.

Each layer concatenates all earlier features, and the convolution after it saves that copy for backward, so
memory grows with the square of the depth. A `cat` takes almost no time to redo.
"""

import torch
from torch import nn

import memcallbacks
from memcallbacks import MemoryTracker


class Dense3d(nn.Module):
    def __init__(self, depth=14, growth=4):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv3d(growth * (n + 1), growth, 3, padding=1) for n in range(depth))

    def forward(self, volume):
        features = [volume]
        for conv in self.convs:
            features.append(conv(torch.cat(features, dim=1)).relu())
        return features[-1]


model = Dense3d()
optimizer = torch.optim.AdamW(model.parameters())
volumes = torch.randn(2, 4, 16, 16, 16)


def loss(batch):
    return model(batch).square().mean()


def train():
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(2):
            with tracker.step(batch=volumes):
                loss(volumes).backward()
                optimizer.step()
                optimizer.zero_grad()
    return tracker.results


before = train()
print("Without a plan:", before.peak())
by_op = before.tensors().groupby("op")["size_bytes"].sum()
print(f"{by_op.idxmax()} holds {by_op.max() / by_op.sum():.0%} of it.\n")

plan = memcallbacks.plan_checkpoints(model, loss, volumes, budget="11MiB", optimizer=optimizer, level="op")
print(plan, end="\n\n")
plan.plot().savefig("frontier.png")

with plan.apply(model):
    print("With the plan:", train().peak())
