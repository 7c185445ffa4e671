"""Allocators that tell less than CUDA's native one, on fakes of their counters."""

import pytest
import torch

from memcallbacks.capture.counters import accelerators, backends
from tests.gpu.fake_cuda import FakeLayer, train_step
from tests.gpu.tracking import mib, track, track_with_messages
from tests.support import MIB


def test_cuda_malloc_async_gives_levels_and_peaks_with_one_message(fake_cuda):
    fake_cuda.backend = "cudaMallocAsync"
    model = FakeLayer(fake_cuda[0])
    run, (message,) = track_with_messages(lambda: train_step(model), steps=3)
    assert "cudaMallocAsync" in message
    steps = run.steps()
    assert mib(steps["peak_bytes"]) == [10] * 3
    assert (
        steps[["active_bytes", "alloc_retries", "rounding_bytes", "inactive_split_bytes"]]
        .isna()
        .all(axis=None)
    )
    assert not steps["traced"].any()


def test_expandable_segments_have_no_inactive_split(fake_cuda, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    model = FakeLayer(fake_cuda[0])
    run, (message,) = track_with_messages(lambda: train_step(model), steps=3)
    assert "expandable segments" in message
    assert run.steps()["inactive_split_bytes"].isna().all()
    assert run.steps()["traced"].all()


def test_a_graphs_pool_gets_one_message(fake_cuda):
    fake_cuda.pool = (1, 0)
    model = FakeLayer(fake_cuda[0])
    _, (message,) = track_with_messages(lambda: train_step(model), steps=3)
    assert "CUDA graphs" in message


def test_an_allocator_with_no_counters_leaves_the_processs_figures(fake_cuda, monkeypatch):
    def unsupported(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    fake_cuda[0].malloc(MIB)
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", unsupported)
    run, (message,) = track_with_messages(lambda: None, steps=3)
    assert "CUDAPluggableAllocator" in message
    assert run.steps()["rss_bytes"].notna().sum() == 3


@pytest.fixture
def fake_counters(fake_cuda, monkeypatch):
    """A fake device that only another back end reads, and that reports nothing to the profiler."""

    def use(backend):
        monkeypatch.setattr(accelerators, "backends", lambda: [backend()])
        fake_cuda.backend = "silent"
        return fake_cuda[0]

    return use


def test_xpu_reads_its_counters(fake_counters, fake_cuda, monkeypatch):
    device = fake_counters(backends.Xpu)
    names = ("allocated_bytes", "active_bytes", "reserved_bytes", "requested_bytes")
    for module in (torch.xpu, torch.xpu.memory):
        monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.xpu, "get_device_properties", torch.cuda.get_device_properties)
    for name, function in {
        "_xpu_memoryStats": lambda index: {key: fake_cuda[index].stats()[key] for key in names},
        "_xpu_resetPeakMemoryStats": torch._C._cuda_resetPeakMemoryStats,
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    device.malloc(2 * MIB - 100)
    sizes = iter([12 * MIB, 4 * MIB])
    steps = track(lambda: device.malloc(next(sizes)).free(), steps=2).steps()
    assert list(steps["device"]) == ["xpu:0"] * 2
    assert mib(steps["peak_bytes"]) == mib(steps["peak_active_bytes"]) == [14, 6]
    assert list(steps["rounding_bytes"]) == [100] * 2
    assert steps["alloc_retries"].isna().all()


@pytest.mark.parametrize("keeps_peaks", [True, False])
def test_mps_has_exact_peaks_only_where_torch_keeps_them(fake_counters, monkeypatch, keeps_peaks):
    device = fake_counters(backends.Mps)

    def stats(_):
        if not keeps_peaks:
            raise RuntimeError("Allocator for mps is not a DeviceAllocator")
        return device.stats()

    for name, function in {
        "_mps_currentAllocatedMemory": lambda: device.levels()["allocated"],
        "_mps_driverAllocatedMemory": lambda: device.levels()["reserved"] + 3 * MIB,
        "_mps_recommendedMaxMemory": lambda: 64 * MIB,
        "_accelerator_getDeviceStats": stats,
        "_accelerator_resetPeakStats": torch._C._cuda_resetPeakMemoryStats,
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    device.malloc(2 * MIB)
    sizes = iter([12 * MIB, 4 * MIB])
    run, (message,) = track_with_messages(lambda: device.malloc(next(sizes)).free(), steps=2)
    steps = run.steps()
    assert "MPS" in message
    assert list(steps["device"]) == ["mps:0"] * 2
    assert mib(steps["peak_bytes"]) == ([14, 6] if keeps_peaks else [2, 2])
    assert list(steps["peak_exact"]) == [keeps_peaks] * 2
    assert mib(steps["outside_bytes"]) == [3 if keeps_peaks else None] * 2
    assert steps["active_bytes"].isna().all()
    assert not steps["traced"].any()
