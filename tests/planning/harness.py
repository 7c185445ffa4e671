"""Measures and compares training steps with nothing but torch's public profiler."""

import gc
import random
from collections import Counter
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from memcallbacks.planning import checkpoints
from memcallbacks.planning.recompute.module_spans import ModuleRecomputer
from memcallbacks.planning.search.problem import ModuleSpan


def live_bytes():
    gc.collect()
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(storages.values())


def peak_of(work, start=None):
    """The highest absolute level while `work` runs. It must not free tensors that are older."""
    start = live_bytes() if start is None else start
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return start + max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def step_peak(model, loss, batch):
    """Of a second step, as a module may keep tensors from the one before."""

    def two_steps():
        for _ in range(2):
            model.zero_grad()
            loss(batch).backward()

    with put_back(model):
        return peak_of(two_steps)


@contextmanager
def put_back(model):
    buffers = {name: buffer.numpy().copy() for name, buffer in model.named_buffers()}
    model.zero_grad()
    yield
    for module in model.modules():
        for left_behind in ("last", "weight"):  # no later recording would see these being freed
            vars(module).pop(left_behind, None)
    model.zero_grad()
    for name, buffer in model.named_buffers():
        buffer.copy_(torch.from_numpy(buffers[name]))


def seed_all():
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)


def as_bytes(tensor):
    if tensor is None:
        return None
    return tensor.detach().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def state_of(model):
    """Weights, gradients, buffers and random state, bit for bit."""
    state = {name: as_bytes(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    state |= {f"{name}.grad": as_bytes(parameter.grad) for name, parameter in model.named_parameters()}
    numpy_state = np.random.get_state()
    return state | {
        "torch": as_bytes(torch.get_rng_state()),
        "python": random.getstate(),
        "numpy": (numpy_state[1].tobytes(), numpy_state[2]),
    }


def outcome(model, loss, batch, steps=2):
    """The state after some steps. The model is then put back, so that it can be trained again."""
    seed_all()
    with put_back(model):
        for _ in range(steps):
            model.zero_grad()
            loss(batch).backward()
        return state_of(model)


def search_for(model, loss, batch, level="module", counts_flops=False):
    probe = checkpoints.make_probe(model, loss, None, level, None)
    probe.counts_flops = counts_flops
    return checkpoints.Search(checkpoints.profile(probe, batch))


def random_segments(problem, rng):
    border, segments = 0, []
    while border in problem.segments:
        segments.append(rng.choice(problem.segments[border]))
        border = segments[-1].end
    return segments


def recompute(model, *spans):
    """Force spans of modules that are each called once, whether or not a planner would choose them."""
    names = Counter(name for span in spans for name in span)
    spans = [ModuleSpan(tuple((name, 0) for name in span)) for span in spans]
    return ModuleRecomputer(model, spans, dict(names)).install()
