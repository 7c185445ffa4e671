"""The model that every distributed test trains, and its sizes by arithmetic."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

WIDTH, HIDDEN, CLASSES, BLOCKS = 32, 128, 4, 2
BLOCK_BYTES = 4 * (2 * WIDTH * HIDDEN + WIDTH + HIDDEN)
MODEL_BYTES = BLOCKS * BLOCK_BYTES + 4 * (WIDTH * CLASSES + CLASSES)
BATCH = (256, 512)  # by rank
LAYERS = {f"blocks.{n}.{layer}" for n in range(BLOCKS) for layer in ("up", "act", "down")}
MODULES = {"", "head", "blocks", *(f"blocks.{n}" for n in range(BLOCKS)), *LAYERS}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Net(nn.Module):
    """`checkpointing` is "none", "reentrant", "nonreentrant" or "wrapper"."""

    def __init__(self, checkpointing="none"):
        super().__init__()
        torch.manual_seed(0)
        wrap = checkpoint_wrapper if checkpointing == "wrapper" else lambda block: block
        self.blocks = nn.ModuleList(wrap(Block()) for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.checkpointing = checkpointing

    def forward(self, x):
        x = x.detach().requires_grad_()  # reentrant checkpointing needs an input that does
        for block in self.blocks:
            if self.checkpointing.endswith("reentrant"):
                x = checkpoint(block, x, use_reentrant=self.checkpointing == "reentrant")
            else:
                x = block(x)
        return self.head(x)


def batch_of(rank, step):
    return torch.randn(BATCH[rank], WIDTH, generator=torch.Generator().manual_seed(2 * step + rank))


def weights_of(model):
    """This rank's own values, as plain lists."""
    local = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    return [p.detach().flatten().tolist() for p in local]


def tell(name, rank, **facts):
    """Leave facts for the tests to read."""
    Path(f"{name}.{rank}.json").write_text(json.dumps(facts, default=str))
