"""A small real training loop that the tests of this folder put their faults into."""

from contextlib import nullcontext

import torch
from torch import nn

from memcallbacks import MemoryTracker

WIDTH = 256
HIDDEN_BYTES = WIDTH * WIDTH * 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.outputs = []

    def forward(self, inputs):
        hidden = torch.relu(self.first(inputs))  # the hidden layer
        self.hidden = hidden.detach()
        return self.head(hidden).square().mean()  # the loss


def train(
    each_step=None, steps=24, *, model=None, epochs=0, each_epoch=None, rows=lambda step: WIDTH, **options
):
    """`each_step(model, loss, step)` ends every step, and `each_epoch(model, tracker)` every epoch."""
    torch.manual_seed(0)
    model = model or Net()
    optimizer = torch.optim.AdamW(model.parameters())
    with MemoryTracker(model, optimizer, **options) as tracker:
        for epoch in range(epochs or 1):
            with tracker.epoch() if epochs else nullcontext():
                for step in range(epoch * steps, (epoch + 1) * steps):
                    with tracker.step():
                        optimizer.zero_grad()
                        loss = model(torch.randn(rows(step), WIDTH))
                        loss.backward()
                        optimizer.step()
                        if each_step:
                            each_step(model, loss, step)
                if each_epoch:
                    each_epoch(model, tracker)
    return tracker.results


def found(run, kind):
    """The one finding of this kind."""
    table = run.findings()
    assert list(table["kind"]).count(kind) == 1, table[["kind", "message"]].to_numpy()
    return table[table["kind"] == kind].iloc[0]


def alarms(run):
    """Whether a jump comes with a slowdown depends on the machine's load, so that is left out."""
    assert len(run.steps()), "a run with no steps has nothing to raise an alarm about"
    return list(run.findings().query("severity != 'info' and kind != 'slowdown'")["message"])


def line_of(source):
    path, _, line = source.rpartition(":")
    with open(path, encoding="utf-8") as file:
        return file.readlines()[int(line) - 1]
