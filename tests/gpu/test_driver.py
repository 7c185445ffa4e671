"""The driver's figures, from a fake of NVML."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest

from memcallbacks import MemoryTracker
from tests.gpu.tracking import mib, track, track_with_messages
from tests.support import MIB


class FakeNvml:
    """It lists the one GPU under its UUID alone. Another process holds 1,000 MiB of it."""

    class NVMLError(Exception):
        pass

    def __init__(self, device):
        self.device, self.uuid = device, f"GPU-fake-{device.index}"
        self.pid, self.outside, self.tells_sizes = os.getpid(), 300 * MIB, True
        self.sessions = self.queries = 0
        self.sampled = threading.Semaphore(0)

    def nvmlInit(self):
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid != self.uuid:
            raise self.NVMLError
        return self.device

    def nvmlDeviceGetMemoryInfo(self, device):
        self.queries += 1
        if threading.current_thread() is not threading.main_thread():
            self.sampled.release()
        return SimpleNamespace(used=device.levels()["reserved"] + self.outside + 1000 * MIB)

    def nvmlDeviceGetComputeRunningProcesses(self, device):
        ours = device.levels()["reserved"] + self.outside if self.tells_sizes else None
        return [
            SimpleNamespace(pid=-1, usedGpuMemory=1000 * MIB),
            SimpleNamespace(pid=self.pid, usedGpuMemory=ours),
        ]


@pytest.fixture
def fake_nvml(fake_cuda, monkeypatch):
    fake_cuda[1].malloc(20 * MIB)
    monkeypatch.setitem(sys.modules, "pynvml", nvml := FakeNvml(fake_cuda[1]))
    return nvml


def test_the_fake_has_only_names_of_the_real_library():
    real = pytest.importorskip("pynvml")
    assert {name for name in vars(FakeNvml) if name.lower().startswith("nvml")} <= set(vars(real))


@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
def test_the_processs_figure_and_the_devices_are_apart(fake_nvml, prefix):
    fake_nvml.uuid = f"{prefix}-fake-1"
    run = track(lambda: fake_nvml.device.malloc(20 * MIB), steps=2, trace="none")
    assert mib(run.steps()["outside_bytes"]) == [300, 300]
    assert mib(run.steps()["device_used_bytes"]) == [1340, 1360]
    assert run.epochs()["driver_peak_bytes"].isna().all()
    assert fake_nvml.sessions == 0


@pytest.mark.parametrize("change", [{"pid": -2}, {"tells_sizes": False}], ids=["container", "windows"])
def test_the_processs_figure_is_null_where_the_driver_will_not_say(fake_nvml, change):
    vars(fake_nvml).update(change)
    steps = track(lambda: None, trace="none").steps()
    assert (mib(steps["outside_bytes"]), mib(steps["device_used_bytes"])) == ([None], [1320])


@pytest.mark.parametrize(("step_s", "queries"), [(0, 1), (2, 1 + 200)])
def test_the_driver_is_asked_once_a_second(fake_nvml, clock, step_s, queries):
    track(lambda: clock.sleep(step_s), steps=200, trace="none")
    assert fake_nvml.queries == queries


def test_driver_peak_sees_a_spike_within_a_step_and_forgets_it_in_the_next_epoch(fake_nvml):
    threads = threading.active_count()
    with MemoryTracker(driver_peak=True, trace="none") as tracker:
        for spike in (500 * MIB, 0):
            with tracker.epoch(), tracker.step():
                for outside in (300 * MIB + spike, 300 * MIB):
                    fake_nvml.outside, fake_nvml.sampled = outside, threading.Semaphore(0)
                    assert all(fake_nvml.sampled.acquire(timeout=30) for _ in range(3))
    epochs = tracker.results.epochs()
    assert mib(epochs["driver_peak_bytes"]) == [820, 320]
    assert mib(epochs["device_used_peak_bytes"]) == [1820, 1320]
    assert threading.active_count() == threads


def test_driver_peak_without_nvml_says_so(fake_cuda):
    fake_cuda[0].malloc(MIB)
    run, (message,) = track_with_messages(lambda: None, steps=2, driver_peak=True, trace="none")
    assert "NVML" in message
    assert run.epochs()["driver_peak_bytes"].isna().all()
