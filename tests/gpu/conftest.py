import sys

import pytest

from memcallbacks.capture.counters import accelerators
from memcallbacks.events.workspaces import Workspaces
from tests.gpu.fake_cuda import FakeCuda


@pytest.fixture
def fake_cuda(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the fake device calls into torch's Linux libraries")
    monkeypatch.setattr(accelerators, "_workspaces", Workspaces())
    monkeypatch.setitem(sys.modules, "pynvml", None)  # a real driver knows nothing of a fake device
    return FakeCuda(monkeypatch)
