"""A steady training loop with room for surprises, and what two runs of it must agree on."""

import gc

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memcallbacks import MemoryTracker
from tests.support import MIB

WIDTH, ROWS, STEPS, ODD_STEP = 64, 32, 12, 9
SPIKE = 64 * MIB  # above cuBLAS's workspace, which torch 2.16 takes anew in each product


def block(size, device="cpu"):
    return torch.ones(size, dtype=torch.uint8, device=device)  # the block


class Scratch(torch.autograd.Function):
    """It takes scratch memory in both directions, as much as its owner says."""

    @staticmethod
    def forward(context, inputs, owner):
        context.owner = owner
        block(owner.size("function"), inputs.device)
        return inputs * 2

    @staticmethod
    def backward(context, gradient):
        block(context.owner.size("function's backward"), gradient.device)
        return gradient * 2, None


class Net(nn.Module):
    """In a step that is `odd`, it takes a spike at the place that `surprise` names."""

    def __init__(self, surprise):
        super().__init__()
        self.first, self.second, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.surprise, self.is_odd = surprise, False

    def size(self, place):
        return SPIKE if self.is_odd and place == self.surprise else 512

    def perhaps(self, place, device):
        if self.size(place) > 512:
            block(SPIKE, device)  # the surprise

    def middle(self, inputs):
        hidden = self.second(inputs).relu()
        if torch._C._current_graph_task_id() != -1:
            self.perhaps("recomputation", inputs.device)
        return hidden.sin()

    def forward(self, inputs):
        device = inputs.device
        self.perhaps("start", device)
        hidden = self.first(inputs).relu()
        self.perhaps("forward", device)
        block(self.size("larger op"), device)
        torch.UntypedStorage(self.size("outside any op"), device=device)
        hidden.register_hook(lambda _: self.perhaps("backward's hook", device))
        hidden = checkpoint(self.middle, Scratch.apply(hidden, self), use_reentrant=False)
        return self.head(hidden).square().mean()


SURPRISES = [
    *("start", "forward", "larger op", "outside any op", "function", "before zero_grad"),
    *("function's backward", "backward's hook", "recomputation", "after the optimizer"),
]


def train(surprise=None, device="cpu", **options):
    gc.collect()
    model = Net(surprise).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    with MemoryTracker(model, optimizer, devices=[device], **options) as tracker:
        for step in range(STEPS):
            model.is_odd, batch = step == ODD_STEP, torch.ones(ROWS, WIDTH, device=device)
            with tracker.step(batch=batch):
                loss = model(batch)
                model.perhaps("before zero_grad", device)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                del loss
                model.perhaps("after the optimizer", device)
    return tracker.results


OPS = (
    "op_index phase module op label source alloc_bytes freed_bytes workspace_bytes peak_bytes allocated_bytes"
)
TENSORS = "size_bytes category tensor tensor_shape dtype module phase op source born_op freed_op"
PLACE = ["peak_phase", "peak_module", "peak_op", "peak_source"]


def rows(table, columns):
    return table[columns.split()].to_numpy(object, na_value=None).tolist()


def assert_same_answers(run, reference, step):
    assert rows(run.ops(step=step), OPS) == rows(reference.ops(step=step), OPS)
    for at in ("start", "peak", "end"):
        tables = (sorted(rows(each.tensors(at, step=step), TENSORS), key=str) for each in (run, reference))
        assert next(tables) == next(tables), at


def both_ways(surprise, device="cpu"):
    """A run with default options, and one that traces every step, from one line so that sources agree."""
    return [train(surprise, device, trace=trace) for trace in ("auto", "all")]
