"""Run out of memory on purpose, read the report, fix the cause, and see what recomputing activations saves.

The failing request is far larger than any machine, so it is refused at once and no memory is really filled.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memcallbacks


class Spread(nn.Module):
    """How far apart the values are. All pairs take memory by the square of their number."""

    def forward(self, values, all_pairs):
        values = values.flatten()
        if all_pairs:
            return (values[:, None] - values[None, :]).square().mean()
        return 2 * values.var(correction=0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Tanh()) for _ in range(6))
        self.head, self.spread = nn.Linear(32, 256), Spread()

    def forward(self, values, all_pairs=False, recompute=False):
        for block in self.blocks:
            values = checkpoint(block, values, use_reentrant=False) if recompute else block(values)
        return self.spread(self.head(values), all_pairs)


def train(rows, **options):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    tracker = memcallbacks.MemoryTracker(model, optimizer)
    try:
        with tracker:
            for _ in range(12):
                with tracker.step():
                    optimizer.zero_grad()
                    model(torch.randn(rows, 32), **options).backward()
                    optimizer.step()
    except RuntimeError:
        if tracker.results.oom is None:
            raise
    return tracker.results


if __name__ == "__main__":
    report = train(32768, all_pairs=True).oom  # the tracker has printed it already
    print(f"\nStored with the run: module {report.module!r} asked for {report.requested_bytes:,} bytes.\n")

    print("With that fixed, keeping activations against recomputing them:")
    print(memcallbacks.compare(train(4096), train(4096, recompute=True)))
