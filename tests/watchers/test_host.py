"""Host memory that grows with no tensor behind it."""

import mmap
import sys

import pytest
import torch

from memcallbacks import MemoryTracker
from tests.support import MIB
from tests.training import WIDTH, Net, alarms, found, train


def test_growth_in_rss_with_no_tensor_behind_it(monkeypatch):
    monkeypatch.setattr(torch, "a_library_cache", [], raising=False)
    blocks = lambda *_: torch.a_library_cache.append(touched(3 * MIB))  # noqa: E731
    leak = found(train(blocks, 40, trace="none"), "leak")
    assert "no tensor behind it" in leak.message
    assert leak.size_bytes == pytest.approx((40 - leak.step) * 3 * MIB, rel=0.2)


def touched(size):
    """Pages of its own, which malloc cannot serve from what earlier tests have freed."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    block.write(b"x" * size)
    return block


class Hoarding(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.cache = size, []

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.cache.append(touched(self.size))
        return torch.ones(WIDTH)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("size", [MIB, 1])
def test_growth_in_a_loader_worker(size):
    model = Net()
    loader = torch.utils.data.DataLoader(Hoarding(size), num_workers=1, multiprocessing_context="fork")
    with MemoryTracker(model, trace="none") as tracker:
        for batch in loader:
            with tracker.step():
                model(batch).backward()
    assert ["loader worker" in message for message in alarms(tracker.results)] == [True] * (size == MIB)
