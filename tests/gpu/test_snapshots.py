"""Snapshots that CUDA's allocator wrote after it ran out of memory."""

import sys

import pytest
import torch

import memcallbacks
from tests.gpu.tracking import DEVICE, by_category, stack

pytestmark = pytest.mark.gpu

WIDTH = 1024
UNIT = WIDTH * WIDTH * 4  # a weight, or a square batch


@pytest.fixture
def history():
    yield torch.cuda.memory._record_memory_history
    torch.cuda.memory._record_memory_history(None)


@pytest.mark.parametrize("entries", [2, 100_000])
def test_the_error_and_what_was_alive_however_short_the_history(workspace_bytes, history, entries):
    history(max_entries=entries)
    model = stack(2, WIDTH, "cpu").to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
    made_at, inputs = sys._getframe().f_lineno, torch.ones(WIDTH, WIDTH, device=DEVICE)
    model(inputs).sum().backward()
    optimizer.step()
    outputs = model(inputs)
    too_many = 2 * torch.cuda.get_device_properties(DEVICE).total_memory // UNIT
    with pytest.raises(torch.OutOfMemoryError):
        failed_at = sys._getframe().f_lineno + 1
        outputs.repeat(too_many, 1)
    requested = torch.cuda.memory_stats(DEVICE)["requested_bytes.all.current"]
    torch.cuda.memory._dump_snapshot("snapshot.pickle")

    oom = memcallbacks.load("snapshot.pickle").oom
    assert (oom.device, oom.op, oom.source) == (DEVICE, "aten::repeat", f"{__file__}:{failed_at}")
    assert (oom.requested_bytes, oom.allocated_bytes) == (too_many * UNIT, requested)
    assert oom.reserved_bytes == torch.cuda.memory_reserved(DEVICE)
    sizes = by_category(oom.breakdown)
    assert [sizes[name] for name in ("parameter", "gradient", "optimizer", "activation")] == [2 * UNIT] * 4
    assert oom.tensors.query(f"source == '{__file__}:{made_at}'")["size_bytes"].tolist() == [UNIT]
