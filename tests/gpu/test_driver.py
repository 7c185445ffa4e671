"""The driver's figures, through NVIDIA's own Python package."""

import ctypes
import os
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from memcallbacks import MemoryTracker
from tests.devices import IS_SIMULATED
from tests.gpu.tracking import DEVICE, counter, empty, track, track_with_messages
from tests.support import MIB

pytestmark = pytest.mark.gpu

# A real driver has other processes, and its own bytes come and go.
exact = pytest.mark.skipif(not IS_SIMULATED, reason="needs a card to itself")


@pytest.fixture
def nvml():
    if torch.version.hip:
        pytest.skip("needs NVML")
    empty(512)
    return pytest.importorskip("pynvml")


def used_bytes():
    free, total = torch.cuda.mem_get_info(DEVICE)
    return total - free


@contextmanager
def held_outside(size):
    """Memory that a library takes from the driver, and not from torch."""
    runtime, address = ctypes.CDLL(None), ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    try:
        yield
    finally:
        runtime.cudaFree(address)


def test_the_figures_are_in_order(nvml):
    """A container may hide the process's own figure, but not the device's."""
    row = track(lambda: empty(MIB), trace="none", devices=[DEVICE]).steps().iloc[0].dropna()
    ours = row["reserved_bytes"] + row.get("outside_bytes", 0)
    assert ours <= row["device_used_bytes"] <= 1.05 * row["device_total_bytes"]


@exact
def test_the_devices_figure_leaves_out_the_drivers_reserve_as_cuda_does(nvml):
    (used,) = track(lambda: None, trace="none", devices=[DEVICE]).steps()["device_used_bytes"]
    assert used == used_bytes()


@exact
def test_an_old_driver_gives_its_figure_with_the_reserve(nvml, monkeypatch):
    """It stands in for a driver that lacks the second version of the call."""

    def only_the_first_version(name):
        return find(name.replace("MemoryInfo_v2", "Missing"))

    find = nvml._nvmlGetFunctionPointer
    monkeypatch.setattr(nvml, "_nvmlGetFunctionPointer", only_the_first_version)
    (used,) = track(lambda: None, trace="none", devices=[DEVICE]).steps()["device_used_bytes"]
    assert used == 80 * 1024 * MIB - torch.cuda.mem_get_info(DEVICE)[0]


@exact
@pytest.mark.usefixtures("workspace_bytes")
def test_the_processs_figure_and_the_devices_are_apart(nvml, monkeypatch):
    def with_a_neighbour(handle, version):
        return SimpleNamespace(used=used_bytes() + 1000 * MIB)

    listed, kept, start = nvml.nvmlDeviceGetComputeRunningProcesses, [], used_bytes()
    neighbour = SimpleNamespace(pid=-1, usedGpuMemory=1000 * MIB)
    monkeypatch.setattr(nvml, "nvmlDeviceGetMemoryInfo", with_a_neighbour)
    monkeypatch.setattr(nvml, "nvmlDeviceGetComputeRunningProcesses", lambda each: [neighbour, *listed(each)])
    run = track(lambda: kept.append(empty(200 * MIB)), steps=2, trace="none", devices=[DEVICE])
    assert list(run.steps()["outside_bytes"]) == [used_bytes() - counter("reserved")] * 2
    assert list(run.steps()["device_used_bytes"] - start) == [1200 * MIB, 1400 * MIB]
    assert run.epochs()["driver_peak_bytes"].isna().all()
    assert nvml._nvmlLib_refcount == 0


def test_a_partition_of_a_card_is_found_under_its_own_prefix(nvml, monkeypatch):
    def only_partitions(uuid):
        return find(uuid.replace("GPU-", "none-").replace("MIG-", "GPU-"))

    find = nvml.nvmlDeviceGetHandleByUUID
    monkeypatch.setattr(nvml, "nvmlDeviceGetHandleByUUID", only_partitions)
    assert track(lambda: None, trace="none", devices=[DEVICE]).steps()["device_used_bytes"].notna().all()


@pytest.mark.parametrize("system", ["container", "windows"])
def test_the_processs_figure_is_null_where_the_driver_will_not_say(nvml, monkeypatch, system):
    pid, size = (-2, 2**40) if system == "container" else (os.getpid(), None)
    listed = [SimpleNamespace(pid=pid, usedGpuMemory=size)]
    monkeypatch.setattr(nvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: listed)
    steps = track(lambda: None, trace="none", devices=[DEVICE]).steps()
    assert steps[["outside_bytes", "device_used_bytes"]].isna().values.tolist() == [[True, False]]


@pytest.mark.parametrize(("step_s", "queries"), [(0, 1), (2, 1 + 200)])
def test_the_driver_is_asked_once_a_second(nvml, monkeypatch, clock, step_s, queries):
    asked, ask = [], nvml.nvmlDeviceGetMemoryInfo
    monkeypatch.setattr(nvml, "nvmlDeviceGetMemoryInfo", lambda *given: asked.append(given) or ask(*given))
    track(lambda: clock.sleep(step_s), steps=200, trace="none", devices=[DEVICE])
    assert len(asked) == queries


@exact
def test_driver_peak_sees_a_spike_within_a_step_and_forgets_it_in_the_next_epoch(nvml, monkeypatch):
    def counted(*given):
        if threading.current_thread() is not threading.main_thread():
            samples[-1].release()
        return ask(*given)

    def wait_for_samples():
        samples.append(threading.Semaphore(0))
        assert all(samples[-1].acquire(timeout=30) for _ in range(3))

    ask, samples, threads = nvml.nvmlDeviceGetMemoryInfo, [threading.Semaphore(0)], threading.active_count()
    monkeypatch.setattr(nvml, "nvmlDeviceGetMemoryInfo", counted)
    with MemoryTracker(driver_peak=True, trace="none", devices=[DEVICE]) as tracker:
        for spike in (500 * MIB, 0):
            with tracker.epoch(), tracker.step():
                with held_outside(spike):
                    wait_for_samples()
                wait_for_samples()
    for column in ("driver_peak_bytes", "device_used_peak_bytes"):
        assert list(tracker.results.epochs()[column] - used_bytes()) == [500 * MIB, 0]
    assert threading.active_count() == threads


def test_driver_peak_without_nvml_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    run, (message,) = track_with_messages(
        lambda: empty(512), driver_peak=True, trace="none", devices=[DEVICE]
    )
    assert "NVML" in message
    assert run.epochs()["driver_peak_bytes"].isna().all()
    assert run.steps()[["outside_bytes", "device_used_bytes"]].isna().all(axis=None)
