"""The holders of a GPU's memory."""

import pytest
import torch

from memcallbacks import MemoryTracker
from memcallbacks.watchers.heap.saved import CAN_READ
from tests.gpu.tracking import DEVICE, SQUARE, empty, stack, track
from tests.support import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine")]


def test_a_checkpoint_on_the_gpu_is_named_and_one_on_the_cpu_is_not():
    model = stack(2)
    resumed = {index: empty(MIB) for index in range(64)}
    on_host = empty(64 * MIB, "cpu")
    run = track(lambda: model(torch.ones(256, 256, device=DEVICE)).sum().backward(), model, steps=5)
    leftovers = run.findings().query("kind == 'leftover'")
    assert leftovers[["holder", "size_bytes", "device"]].to_numpy().tolist() == [
        ["resumed", on_host.nbytes, DEVICE]
    ]
    table = run.tensors()
    assert list(table["size_bytes"][table["holder"] == "resumed"]) == [MIB] * len(resumed)
    assert table["size_bytes"].sum() == run.peak().peak_bytes


@pytest.mark.skipif(not CAN_READ, reason="this torch cannot show what a graph has saved")
def test_the_last_steps_graph_is_named():
    model = stack(8)
    with MemoryTracker(model) as tracker:
        for _ in range(4):
            with tracker.step():
                loss = model(torch.ones(1024, 256, device=DEVICE)).sum()
    old = tracker.results.tensors().query("holder == 'loss' and category == 'other'")
    assert old["size_bytes"].sum() == 9 * 4 * SQUARE + max(loss.nbytes, 512)  # the input and each output
