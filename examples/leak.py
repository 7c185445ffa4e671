"""Train with two leaks in the code, and let the tracker say which variables hold the memory."""

import textwrap

import torch
from torch import nn

from memcallbacks import MemoryTracker


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 1024), nn.Linear(1024, 10)
        self.features = []

    def forward(self, inputs):
        features = torch.relu(self.body(inputs))
        self.features.append(features.detach())  # nothing ever clears this
        return self.head(features)


def train():
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    total_loss = 0
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(60):
            with tracker.step():
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(torch.randn(64, 64)), torch.randint(10, (64,)))
                loss.backward()
                optimizer.step()
                total_loss += loss  # should be loss.item()
    return tracker.results


if __name__ == "__main__":
    for finding in train().findings().itertuples():
        print(textwrap.fill(f"{finding.kind}: {finding.message} {finding.advice}", 100), end="\n\n")
