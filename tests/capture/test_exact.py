"""A figure is right, or is not marked exact."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import memcallbacks
from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.capture.tensors.blocks import Blocks
from memcallbacks.capture.tensors.extents import Extents
from memcallbacks.store import writer
from memcallbacks.units import parse_size
from tests.capture.drawn_programs import windows_on
from tests.support import MIB, run_python
from tests.tracking.watching import broken, check


def test_every_exact_step_of_drawn_programs_has_the_counted_levels(engine):
    code = f"from tests.capture.drawn_programs import check; print(list(check({engine!r}, 45)))"
    exact, inexact = json.loads(run_python(code).stdout)
    assert exact > 100
    assert inexact <= (0 if engine == "native" else exact / 4)


class Owner:
    pass


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 20)), max_size=40) | st.integers(0, 99))
)
def test_extents_cover_each_live_byte_once_and_end_with_their_last_storage(actions):
    counted, live = set(), []

    def free(address, size):
        for byte in range(address, address + size):
            counted.remove(byte)

    extents = Extents(free)
    for action in actions:
        if isinstance(action, int):
            del live[action % 3 :: 1 + action % 2]
        else:
            live += [(*block, Owner()) for block in action]
            live.sort(key=lambda block: block[0])
            addresses, sizes = (np.array([block[n] for block in live], np.int64) for n in (0, 1))
            added = extents.add(Blocks([block[2] for block in live], addresses, sizes, sizes < 0))
            for address, size in zip(*added, strict=True):
                assert counted.isdisjoint(range(address, address + size))
                counted.update(range(address, address + size))
        assert counted >= {byte for address, size, _ in live for byte in range(address, address + size)}
        assert counted == set(filter(extents.covers, range(320)))
    live.clear()
    assert not counted


def test_live_tensors_counts_overlapping_windows_once():
    before = memcallbacks.live_tensors().size_bytes.sum()
    windows = windows_on(array := np.ones(4096, "float32"))
    assert (
        memcallbacks.live_tensors().size_bytes.sum() - before == array.nbytes < sum(w.nbytes for w in windows)
    )


def test_a_plan_counts_overlapping_windows_once():
    model, batch = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.ones(4, 8)

    def predicted():
        return memcallbacks.plan_checkpoints(model, lambda x: model(x).sum(), batch).predicted_peak_bytes

    before = predicted()
    windows = windows_on(array := np.ones(4096, "float32"))
    assert predicted() - before == array.nbytes < sum(window.nbytes for window in windows)


def test_a_frozen_heap_is_counted_and_stays_frozen_and_a_plan_leaves_no_gradient_on_it(engine):
    run_python(
        """
        import gc, torch, memcallbacks

        def main():
            data, scale = torch.ones(2**20), torch.ones(1, requires_grad=True)
            model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16))
            gc.freeze()
            young = []
            with memcallbacks.MemoryTracker() as tracker, tracker.step():
                pass
            assert tracker.results.steps().peak_bytes[0] == 4 * (2**20 + 1 + 2 * 17 * 16)
            listed = set(map(id, gc.get_objects()))
            assert id(young) in listed and id(data) not in listed
            memcallbacks.plan_checkpoints(model, lambda x: (model(x) * scale).sum(), torch.ones(4, 16))
            assert [leaf.grad for leaf in (scale, *model.parameters())] == [None] * 5

        main()
        """
    )


@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_a_spike_outside_the_epochs_is_the_runs_peak(when, engine):
    def perhaps(now):
        if now == when:
            torch.ones(100 * MIB, dtype=torch.uint8)

    with MemoryTracker() as tracker:
        perhaps("before")
        for then in ("between", "after"):
            with tracker.epoch(), tracker.step():
                pass
            perhaps(then)
    run = tracker.results
    peak, step = run.peak(), run.steps().iloc[0]
    assert (peak.peak_bytes, peak.exact, peak.between_steps) == (step.start_bytes + 100 * MIB, True, True)
    assert check(run, f"--max-peak={step.start_bytes + MIB}") == 1
    rss = parse_size(re.search(r"\(RSS\) reached (\S+ \w+)", " ".join(run.summary().split()))[1])
    assert rss > run.steps().rss_bytes.min() + 40 * MIB
    assert memcallbacks.compare(run, run).peak.a_bytes.iloc[-1] == pytest.approx(rss, rel=0.05)


def test_the_headline_has_the_rss_of_a_spike_between_steps(engine):
    with MemoryTracker() as tracker, tracker.epoch():
        with tracker.step():
            pass
        np.ones(200 * MIB, "uint8")
    run = tracker.results
    size = re.search(r"\(RSS\) reached (\S+ \w+)", " ".join(run.summary().split()))[1]
    assert parse_size(size) == pytest.approx(run.epochs().rss_peak_bytes[0], rel=0.05)
    assert run.epochs().rss_peak_bytes[0] > run.steps().rss_peak_bytes[0] + 150 * MIB


def test_a_peak_is_not_exact_if_another_step_may_have_been_higher():
    graph = torch.ones(MIB, requires_grad=True).exp().sum()  # only autograd holds the exponentials
    with MemoryTracker(engine="native") as tracker:
        with tracker.step():
            del graph
        with tracker.step():
            torch.empty(5 * MIB, dtype=torch.uint8)
    peak = tracker.results.peak()
    assert (peak.step, list(tracker.results.steps().peak_exact), peak.exact) == (1, [False, True], False)


def test_the_peak_of_a_run_whose_tracking_stopped_is_not_exact(monkeypatch):
    with pytest.warns(MemcallbacksWarning, match="injected"), MemoryTracker() as tracker:
        for _ in range(2):
            with tracker.step():
                pass
            monkeypatch.setattr(writer.Writer, "append", broken)
    assert (list(tracker.results.steps().peak_exact), tracker.results.peak().exact) == ([True], False)


def test_frees_on_a_pools_thread_are_counted_or_else_no_step_is_exact_and_none_leaks(engine, clock):
    with ThreadPoolExecutor(1) as pool, MemoryTracker(trace="none") as tracker:
        for _ in range(60):
            with tracker.step():
                pool.submit([torch.ones(MIB, dtype=torch.uint8)].clear).result()
    steps = tracker.results.steps()
    assert set(steps.peak_exact) == {engine == "native"}
    assert steps.query("peak_exact").allocated_bytes.nunique() <= 1
    assert "leak" not in set(tracker.results.findings().kind)


def test_only_a_thread_that_ran_the_users_code_costs_exactness_and_only_on_the_profiler(engine):
    (timer := threading.Timer(600, print)).start()
    with ThreadPoolExecutor(1) as idle, ExitStack() as stack:
        stack.callback(timer.cancel)
        idle.submit(int).result()
        with MemoryTracker(trace="none") as tracker:
            for step in range(3):
                with tracker.step():
                    if step == 1:
                        (thread := threading.Thread(target=lambda: torch.ones(MIB))).start()
                        thread.join()
    assert list(tracker.results.steps().peak_exact) == [True, engine == "native", True]


def test_a_model_on_a_device_that_cannot_be_read_is_named_and_no_peak_is_exact(engine):
    run_python(
        """
        import torch, torch._lazy.ts_backend, memcallbacks

        torch._lazy.ts_backend.init()
        model = torch.nn.Linear(8, 8).to("lazy")
        with memcallbacks.MemoryTracker(model, trace="none") as tracker, tracker.step():
            model(torch.ones(8).to("lazy"))
        assert list(tracker.results.steps().peak_exact) == [False]
        """,
        warns="the model is on lazy, whose memory cannot be read",
    )
