"""The check of every replay on CUDA: it waits for the device once, and takes next to no memory."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from memcallbacks import plan_checkpoints
from memcallbacks.planning.recompute import audit
from memcallbacks.planning.recompute.fingerprints import Fingerprint
from tests.planning import models

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("level", ["module", "op"])
def test_the_device_is_read_once_when_backward_has_ended(level, monkeypatch):
    model, loss, batch = models.mlp()
    model, batch = model.cuda(), batch.cuda()
    plan = plan_checkpoints(model, loss, batch, level=level)
    reads, differences = [], audit.differences

    def noting(pairs):
        reads.append(all(parameter.grad is not None for parameter in model.parameters()))
        return differences(pairs)

    monkeypatch.setattr(audit, "differences", noting)
    model.zero_grad()
    with plan.apply(model), profile(activities=[ProfilerActivity.CPU]) as profiler:
        loss(batch).backward()
    names = [event.name for event in profiler.events()]
    assert reads == [True]
    assert (names.count("aten::_to_copy"), names.count("aten::_local_scalar_dense")) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[:, 1:2048]], ids=["dense", "T", "gaps"]
)
def test_a_fingerprint_takes_no_large_temporary(view, dtype):
    tensor = view(torch.empty(16384, 4096, dtype=dtype, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fingerprint = Fingerprint(tensor)
    assert fingerprint.on_device
    assert torch.cuda.memory_allocated() - before <= 1024
    assert torch.cuda.max_memory_allocated() - before <= 64 * 1024
