import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from memcallbacks import MemoryTracker
from memcallbacks.errors import MemcallbacksWarning
from tests.support import MIB

DEVICE = "cuda:0"
CPU = torch.profiler.ProfilerActivity.CPU
SQUARE = 256 * 256 * 4  # the bytes of a weight in `stack`


@contextmanager
def op(name):
    """Makes one op, with a name of its own, of a block of code. Torch does that only under a profiler."""
    with (
        nullcontext() if torch.autograd._profiler_enabled() else torch.profiler.profile(activities=[CPU]),
        torch._C._profiler._RecordFunctionFast(name),
    ):
        yield


def track_with_messages(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = track(*arguments, **options)
    return run, [str(each.message) for each in caught if each.category is MemcallbacksWarning]


def track(work, model=None, steps=1, **options):
    with MemoryTracker(model, **options) as tracker:
        for _ in range(steps):
            with tracker.step():
                work()
    return tracker.results


def mib(column):
    return [None if size is None else size / MIB for size in column.to_numpy(object, na_value=None)]


def empty(size, device=DEVICE):
    """A tensor of so many bytes. Up to 1 MiB, a multiple of 512 always gets a block of just that size."""
    return torch.empty(size, dtype=torch.uint8, device=device)


def counter(name, device=DEVICE, which="current"):
    """One of torch's own counters of bytes, such as "active"."""
    return torch.cuda.memory_stats(device).get(f"{name}_bytes.all.{which}", 0)


def by_op(run, column):
    return {row["op"]: row[column] for row in run.ops().to_dict("records")}


def by_category(breakdown):
    return dict(zip(breakdown["category"], breakdown["size_bytes"], strict=True))


def stack(depth, width=256, device=DEVICE):
    """Linear layers and ReLUs in turn. With no biases, all tensors of a square batch have one size."""
    pairs = ((nn.Linear(width, width, bias=False, device=device), nn.ReLU()) for _ in range(depth))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))
