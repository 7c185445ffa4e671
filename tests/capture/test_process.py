"""The whole process's figures: its resident set, and Python's heap."""

import json
import resource
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import memcallbacks
from benchmarks import workloads
from memcallbacks import MemoryTracker
from memcallbacks.capture.counters import process
from memcallbacks.watchers.leaks import walk, watcher
from tests.support import MIB, run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@on_linux
def test_the_rss_peak_sees_a_spike_and_forgets_it_afterwards():
    with MemoryTracker(devices=[]) as tracker:
        for mib in (1, 200, 1):
            with tracker.step():
                np.ones(mib * MIB, dtype=np.uint8)
    steps = tracker.results.steps()
    assert list((steps.rss_peak_bytes - steps.rss_bytes) / MIB) == pytest.approx([0, 200, 0], abs=8)
    assert steps.peak_bytes.isna().all()
    assert not steps.traced.any()


@on_linux
def test_our_own_decoding_is_not_in_the_next_steps_rss_peak():
    workload = workloads.build("mlp")
    with MemoryTracker(trace=[3]) as tracker:
        for _ in range(5):
            with tracker.step():
                workload.step()
                workload.step()
    peaks = tracker.results.steps().rss_peak_bytes
    assert peaks[4] - peaks[2] < 24 * MIB


def test_the_search_for_leaks_is_not_in_the_heaps_peak(monkeypatch):
    def costly(*arguments, **options):
        bytearray(300 * MIB)
        return walk.VariableWalk(*arguments, **options)

    monkeypatch.setattr(watcher, "VariableWalk", costly)
    with MemoryTracker(python_heap=True, trace="none") as tracker:
        for _ in range(3):
            with tracker.step():
                bytearray(100 * MIB)
    assert tracker.results.epochs().heap_peak_bytes[0] == pytest.approx(100 * MIB, abs=10 * MIB)


@on_linux
def test_reset_peaks_false_leaves_the_processs_mark_alone():
    np.ones(300 * MIB, dtype=np.uint8)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with MemoryTracker(reset_peaks=False, trace="none") as tracker:
        pass
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >= before
    assert not tracker.results.steps().rss_peak_exact[0]


@on_linux
def test_a_peak_that_the_process_inherited_is_no_steps_peak():
    result = run_python(
        """
        import os, sys
        if not sys.argv[1:]:
            ballast = b"1" * 1500 * 2**20
            os.execv(sys.executable, [sys.executable, __file__, "again"])

        from memcallbacks import MemoryTracker
        with MemoryTracker(devices=[]) as tracker:
            for mib in (1, 100, 1):
                with tracker.step():
                    b"1" * (mib * 2**20)
        print(tracker.results.steps().eval("rss_peak_bytes - rss_bytes").tolist())
        """
    )
    assert json.loads(result.stdout) == pytest.approx([0, 100 * MIB, 0], abs=8 * MIB)


def test_without_proc_fork_and_glibc_as_on_macos_and_windows():
    run_python(
        """
        import concurrent.futures.thread, ctypes, os
        import numpy, pandas, pyarrow.parquet, torch

        def absent(*_):
            raise FileNotFoundError

        real = os.open
        os.open = lambda path, *a, **k: absent() if str(path).startswith("/proc") else real(path, *a, **k)
        ctypes.CDLL = absent
        del os.fork, os.register_at_fork, os.pread

        from memcallbacks import MemoryTracker
        with MemoryTracker(trace=[1], dirpath="run") as tracker:
            for mib in (1, 1, 100):
                with tracker.step():
                    kept = None
                    kept = torch.ones(mib * 2**20, dtype=torch.uint8)
        """
    )
    steps = memcallbacks.load("run").steps()
    assert list(steps.peak_bytes - steps.start_bytes[0]) == [MIB, MIB, 100 * MIB]
    assert list(steps.traced) == [False, True, False]
    assert steps.rss_bytes[2] - steps.rss_bytes[1] == pytest.approx(99 * MIB, abs=16 * MIB)
    assert (steps.rss_peak_bytes >= steps.rss_bytes).all()


def test_the_mark_that_windows_keeps_is_exact_only_for_a_new_record():
    readings = iter([(100, 500), (200, 500), (150, 900)])

    class FakeWindowsProcess:
        def memory_info(self):
            rss, peak = next(readings)
            return SimpleNamespace(rss=rss, peak_wset=peak)

    meter = process.PortableRssMeter()
    meter._process = FakeWindowsProcess()
    assert [meter.read()[process.RSS][:3] for _ in range(3)][1:] == [(200, 200, False), (150, 900, True)]


@pytest.mark.parametrize("users_own", [False, True])
def test_python_heap_reports_used_and_peak_bytes(users_own):
    if users_own:
        tracemalloc.start()
    try:
        with MemoryTracker(python_heap=True, trace="none") as tracker, tracker.epoch(), tracker.step():
            kept = bytearray(30 * MIB)
            bytearray(100 * MIB)
        assert tracemalloc.is_tracing() == users_own
    finally:
        tracemalloc.stop()
    epoch = tracker.results.epochs().iloc[0]
    assert epoch.heap_used_bytes == pytest.approx(len(kept), abs=10 * MIB)
    assert epoch.heap_peak_bytes == pytest.approx(130 * MIB, abs=10 * MIB)
