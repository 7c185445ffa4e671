"""XPU and MPS, which cannot be simulated, on a fake of their allocators' counters."""

from types import SimpleNamespace

import pytest
import torch

from memcallbacks.capture.counters import accelerators, backends
from tests.gpu.tracking import mib, track, track_with_messages
from tests.support import MIB


class FakeCounters:
    """A level and its peak. One block of 2 MiB, 100 B more than was asked for, is always there."""

    level = peak = 2 * MIB

    def spike(self, size):
        self.peak = max(self.peak, self.level + size)

    def reset(self, _):
        self.peak = self.level

    def stats(self, _):
        sums = {"all": {"current": self.level, "peak": self.peak}}
        stats = dict.fromkeys(["allocated_bytes", "active_bytes", "reserved_bytes"], sums)
        return {**stats, "requested_bytes": {"all": {"current": self.level - 100}}}


@pytest.fixture
def counters(monkeypatch):
    fake = FakeCounters()
    for name, function in {
        "_xpu_memoryStats": fake.stats,
        "_xpu_resetPeakMemoryStats": fake.reset,
        "_accelerator_getDeviceStats": fake.stats,
        "_accelerator_resetPeakStats": fake.reset,
        "_mps_currentAllocatedMemory": lambda: fake.level,
        "_mps_driverAllocatedMemory": lambda: fake.level + 3 * MIB,
        "_mps_recommendedMaxMemory": lambda: 64 * MIB,
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    return fake


@pytest.fixture
def xpu(counters, monkeypatch):
    monkeypatch.setattr(accelerators, "backends", lambda: [backends.Xpu()])
    for module in (torch.xpu, torch.xpu.memory):
        monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(total_memory=64 * MIB))
    return counters


def test_xpu_reads_its_counters(xpu):
    sizes = iter([12 * MIB, 4 * MIB])
    steps = track(lambda: xpu.spike(next(sizes)), steps=2).steps()
    assert list(steps["device"]) == ["xpu:0"] * 2
    assert mib(steps["peak_bytes"]) == mib(steps["peak_active_bytes"]) == [14, 6]
    assert list(steps["rounding_bytes"]) == [100] * 2
    assert steps["alloc_retries"].isna().all()


@pytest.mark.parametrize("reset", ["_xpu_resetPeakMemoryStats", "_accelerator_resetPeakStats"])
def test_a_peak_survives_a_reset_in_the_step_that_first_uses_a_device(xpu, reset):
    def work():
        xpu.level, xpu.peak = 2 * MIB, 12 * MIB
        getattr(torch._C, reset)(0)

    xpu.level = xpu.peak = 0
    steps = track(work, steps=2, trace="none").steps(device="xpu:0")
    assert mib(steps["peak_bytes"]) == [12, 12]
    assert steps["peak_exact"].all()


@pytest.mark.parametrize("keeps_peaks", [True, False])
def test_mps_has_exact_peaks_only_where_torch_keeps_them(counters, monkeypatch, keeps_peaks):
    def unsupported(_):
        raise RuntimeError("Allocator for mps is not a DeviceAllocator")

    monkeypatch.setattr(accelerators, "backends", lambda: [backends.Mps()])
    if not keeps_peaks:
        monkeypatch.setattr(torch._C, "_accelerator_getDeviceStats", unsupported)
    sizes = iter([12 * MIB, 4 * MIB])
    run, (message,) = track_with_messages(lambda: counters.spike(next(sizes)), steps=2)
    steps = run.steps()
    assert "MPS" in message
    assert list(steps["device"]) == ["mps:0"] * 2
    assert mib(steps["peak_bytes"]) == ([14, 6] if keeps_peaks else [2, 2])
    assert list(steps["peak_exact"]) == [keeps_peaks] * 2
    assert mib(steps["outside_bytes"]) == [3 if keeps_peaks else None] * 2
    assert steps["active_bytes"].isna().all()
    assert not steps["traced"].any()
