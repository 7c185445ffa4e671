"""Watching changes nothing, and no fault of ours reaches the user's loop."""

import cProfile
import gc
import json
import os
import pstats
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import profile, schedule

import memcallbacks
from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.capture import ranks, sampler
from memcallbacks.capture.cpu import level
from memcallbacks.capture.profiler import event_tree, recordings
from memcallbacks.capture.tensors import models
from memcallbacks.cli import main
from memcallbacks.store import writer
from memcallbacks.tracking import timeline, tracker
from memcallbacks.watchers import base
from memcallbacks.watchers.leaks import watcher
from tests.jobs import installed, small_net, train_step
from tests.support import MIB, run_python


def job():
    model = small_net()
    return model, torch.optim.Adam(model.parameters())


def watch(steps=4, each=train_step, **options):
    model, optimizer = job()
    with MemoryTracker(model, optimizer, **options) as watching:
        for _ in range(steps):
            with watching.step(), watching.region("all"):
                each(model, optimizer)
    return watching.results, model


def rises(run):
    return list(run.steps().eval("peak_bytes - start_bytes"))


def broken(*_, **__):
    raise RuntimeError("injected")


def check(run, condition):
    return main(["check", str(run.path), condition])


def unwatched_weights(steps=4):
    model, optimizer = job()
    for _ in range(steps):
        train_step(model, optimizer)
    return list(model.parameters())


@pytest.mark.parametrize("trace", ["auto", "all", "none"])
def test_weights_are_the_same_and_nothing_stays_installed(trace):
    expected, before = unwatched_weights(), installed()
    run, model = watch(trace=trace, python_heap=True)
    assert (
        list(run.steps().traced)
        == {"auto": [True] * 3 + [False], "all": [True] * 4, "none": [False] * 4}[trace]
    )
    assert run.steps().peak_exact.all()
    assert all(map(torch.equal, expected, model.parameters()))
    assert installed() == before


def test_no_tensor_or_model_is_kept_alive():
    model, optimizer = job()
    with MemoryTracker(model, optimizer, trace="all") as watching:
        batch = torch.ones(4, 64)
        storage = weakref.ref(batch.untyped_storage())
        with watching.step(batch=batch):
            model(batch).sum().backward()
            del batch
            assert storage() is None
        reference = weakref.ref(model[0].weight)
        del model, optimizer
        gc.collect()
        assert reference() is None
    assert {"batch", "0.weight"} <= set(watching.results.tensors("start").tensor)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"trace": "every"}, "trace='every'"),
        ({"trace": 3}, "trace=3.*list"),
        ({"trace": [1.5]}, r"trace=\[1.5\]"),
        ({"trace": range(-1, 2)}, "trace=range"),
        ({"devices": ["gpu0"]}, "'gpu0' is not a device"),
        ({"dirpath": 7}, "dirpath=7"),
        ({"dirpath": __file__}, "is a file"),
        ({"reset_peaks": "no"}, "reset_peaks='no'"),
        ({"model": "resnet"}, "`model` got a str"),
        ({"optimizer": torch.nn.ReLU()}, "`optimizer` got a ReLU"),
    ],
)
def test_bad_options_fail_in_the_constructor(arguments, words):
    with pytest.raises(ValueError, match=words):
        MemoryTracker(**arguments)


def test_misuse_of_the_blocks_is_named():
    watching = MemoryTracker()
    with pytest.raises(ValueError, match="inside `with tracker:`"):
        watching.step()
    with watching:
        with pytest.raises(ValueError, match="'training' is not one of train"):
            watching.step("training")
        with watching.step(), pytest.raises(ValueError, match="Use region"):
            watching.step()


def test_a_compiled_model_is_not_recompiled_and_its_graph_is_not_broken():
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")

    class Marked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_net()

        def forward(self, inputs):
            with memcallbacks.region("compiled"):
                return self.net(inputs)

    model = torch.compile(Marked(), backend=backend, fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters())
    with MemoryTracker(model, optimizer, trace=[0, 1, 3]) as watching:
        for _ in range(4):
            with watching.step():
                train_step(model, optimizer)
    train_step(model, optimizer)
    assert backend.frame_count == 1
    compiling, later = watching.results.ops(step=0), watching.results.ops(step=3)
    assert len(compiling) < 3 * len(later)  # the compiler's own thousands of ops are not recorded
    assert set(compiling.phase[compiling.op == "aten::addcdiv_"]) == {"optimizer"}
    products = later[later.op.isin(["aten::addmm", "aten::mm"])]
    assert products.compiled.all()
    assert set(products.module) == {""}
    assert set(products.phase) == {"forward", "backward"}
    assert "net.0.weight.grad" in set(watching.results.tensors("end", step=3).tensor)


def saw_linear(profiler):
    return "aten::linear" in {event.name for event in profiler.events()}


def test_a_profiler_started_before_us_wins():
    with profile() as theirs, pytest.warns(MemcallbacksWarning, match="pauses") as caught:
        run, _ = watch()
    assert saw_linear(theirs)
    assert len(caught) == 1
    assert run.steps().peak_bytes.isna().all()
    assert run.steps().rss_peak_bytes.notna().all()


@pytest.mark.parametrize("trace", ["all", "none"])
def test_a_profiler_started_inside_a_step_wins_and_we_come_back(trace):
    profilers = iter([None, None, theirs := profile(), None])

    def each(model, optimizer):
        if profiler := next(profilers):
            with profiler:
                train_step(model, optimizer)
        else:
            train_step(model, optimizer)

    with pytest.warns(MemcallbacksWarning, match="pauses"):
        steps = watch(each=each, trace=trace)[0].steps()
    assert saw_linear(theirs)
    assert list(steps.peak_bytes.isna()) == [False, False, True, False]
    assert list(steps.peak_exact) == [True, True, False, True]
    assert steps.peak_bytes[3] == steps.peak_bytes[1]


@pytest.mark.parametrize("wait", [0, 2])
def test_a_scheduled_profiler_wins_even_while_it_warms_up(wait):
    seen = []
    plan = schedule(wait=wait, warmup=1, active=1, repeat=1)
    with profile(schedule=plan, on_trace_ready=lambda done: seen.append(saw_linear(done))) as theirs:

        def each(model, optimizer):
            train_step(model, optimizer)
            theirs.step()

        with pytest.warns(MemcallbacksWarning, match="pauses"):
            steps = watch(6, each, trace="all")[0].steps()
    assert seen == [True]
    assert steps.traced.iloc[-1]
    assert not steps.traced[wait : wait + 2].any()


@pytest.mark.parametrize("started", ["before", "inside"])
def test_cprofile_keeps_running(started):
    theirs = cProfile.Profile()
    first = iter([started == "inside"])

    def each(model, optimizer):
        if next(first, False):
            theirs.enable()
        train_step(model, optimizer)

    if started == "before":
        theirs.enable()
    try:
        run, _ = watch(3, each, trace="all")
    finally:
        theirs.disable()
    calls = {function: counts[0] for (_, _, function), counts in pstats.Stats(theirs).stats.items()}
    assert calls["train_step"] == 3
    assert set(run.ops(step=2).query("op == 'aten::linear'").phase) == {"forward"}


class Reports(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        with memcallbacks.region("in a worker"):
            return torch.autograd._profiler_enabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("trace", ["all", "none"])
def test_forked_loader_workers_inherit_no_recording(trace):
    with MemoryTracker(trace=trace) as watching:
        answers = list(torch.utils.data.DataLoader(Reports(), num_workers=1, multiprocessing_context="fork"))
    assert not any(answers)
    assert list(watching.results.steps().peak_exact) == [True]
    assert watching.results.regions().empty


def test_a_tracker_left_open_at_exit_is_closed_and_a_default_run_is_silent():
    result = run_python(
        """
        import torch
        from memcallbacks import MemoryTracker
        from tests.jobs import small_net, train_step

        model = small_net()
        optimizer = torch.optim.Adam(model.parameters())
        older = [torch.ones(1) for _ in range(2500)]
        graph = model(torch.ones(2, 64))
        tracker = MemoryTracker(model, optimizer, dirpath="run").__enter__()
        for _ in range(5):
            with tracker.step():
                graph = older = None
                train_step(model, optimizer)
        with tracker.epoch():
            pass
        step = tracker.step("val")
        step.__enter__()
        """
    )
    assert result.stdout == result.stderr == ""
    assert len(memcallbacks.load("run").steps()) == 6


def test_a_second_tracker_steps_aside_and_corrupts_nothing():
    first, second = MemoryTracker(), MemoryTracker()
    before = installed()
    with pytest.warns(MemcallbacksWarning, match="another tracker"), first, second:
        for _ in range(2):
            with first.step(), second.step():
                torch.empty(1000, dtype=torch.uint8)
    assert installed() == before
    steps = first.results.steps()
    assert list(steps.peak_bytes - steps.start_bytes) == [1000, 1000]
    assert first.results.path != second.results.path
    assert second.results.steps().peak_bytes.isna().tolist() == [True, True]


def test_a_step_with_too_many_events_falls_back_to_counters(monkeypatch):
    expected = rises(watch(trace="none")[0])
    monkeypatch.setattr(event_tree, "MAX_EVENTS", 100)
    with pytest.warns(MemcallbacksWarning, match="too many to trace") as caught:
        run, _ = watch(trace="all")
    assert len(caught) == 1
    assert not run.steps().traced.any()
    assert run.steps().peak_exact.all()
    assert rises(run) == expected


def test_set_up_before_the_first_step_costs_no_trace_and_keeps_its_peak(monkeypatch):
    monkeypatch.setattr(event_tree, "MAX_EVENTS", 1000)
    with MemoryTracker() as watching:
        for _ in range(2000):
            torch.empty(1)
        torch.empty(MIB, dtype=torch.uint8)
        for _ in range(2):
            with watching.step():
                torch.empty(1)
    steps = watching.results.steps()
    assert list(steps.traced) == [True, True]
    assert steps.gap_peak_bytes[0] == steps.start_bytes[0] + MIB


@pytest.mark.parametrize("name", ["_ExtraFields_PyCall", "_ExtraFields_TorchOp", "_TensorMetadata"])
def test_a_missing_profiler_type_costs_only_the_traces(name, monkeypatch):
    expected = rises(watch(trace="none")[0])
    monkeypatch.delattr(torch._C._profiler, name)
    with pytest.warns(MemcallbacksWarning, match=f"{name}.*counters only"):
        run, _ = watch()
    assert (rises(run), run.status) == (expected, {0: "finished"})


@pytest.mark.parametrize("for_their_profiler", [False, True])
def test_a_recording_that_fails_as_it_closes_costs_only_the_traces(for_their_profiler, monkeypatch):
    disable = torch._C._autograd._disable_profiler

    def fail():  # as torch 2.6 does now and then, when Python threads end during a step
        disable()
        raise RuntimeError("Python replay stack is empty")

    message = "your own profiler" if for_their_profiler else "stack is empty.*counters only"
    with pytest.warns(MemcallbacksWarning, match=message), MemoryTracker(trace=[0]) as watching:
        with watching.step():
            monkeypatch.setattr(torch._C._autograd, "_disable_profiler", fail)
            if for_their_profiler:
                with profile():
                    pass
        with watching.step():
            torch.empty(MIB, dtype=torch.uint8)
    assert watching.results.status == {0: "finished"}
    assert rises(watching.results)[1] == MIB


def test_a_missing_private_call_falls_back_to_counters(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_enable_profiler_legacy")
    with pytest.warns(MemcallbacksWarning, match="lacks _enable_profiler_legacy"):
        steps = watch()[0].steps()
    assert steps.peak_bytes.isna().all()
    assert steps.rss_bytes.notna().sum() == 4


# Where a fault is put, and how many of four steps are stored in spite of it.
FAULTS = [
    *((timeline.Timeline, name, 0) for name in ("begin", "begin_step", "end_step", "discard_step")),
    *((timeline.Timeline, name, 0) for name in ("begin_region", "end_region")),
    (sampler.Sampler, "_read", 0),
    (level.CpuLevel, "rescan", 0),
    (models.TrackedModels, "describe_all", 0),
    (recordings.LightRecording, "sizes", 0),
    (writer.Writer, "append", 0),
    *((timeline.Timeline, name, 4) for name in ("end_epoch", "finish")),
]
TRACE_FAULTS = [(timeline, "decode"), (recordings.DetailedRecording, "read"), (writer.Writer, "add_trace")]


def watch_with_a_fault(owner, name, monkeypatch):
    """It warns once, leaves nothing installed, and training goes on unchanged."""
    expected, before = unwatched_weights(), installed()
    monkeypatch.setattr(owner, name, broken)
    with pytest.warns(MemcallbacksWarning, match="injected") as caught:
        run, model = watch()
    assert len(caught) == 1
    assert installed() == before
    assert all(map(torch.equal, expected, model.parameters()))
    return run


@pytest.mark.parametrize(("owner", "name", "kept"), FAULTS, ids=[name for _, name, _ in FAULTS])
def test_a_fault_that_stops_tracking_is_told_by_the_run(owner, name, kept, monkeypatch):
    run = watch_with_a_fault(owner, name, monkeypatch)
    assert (len(run.steps()), run.status) == (kept, {0: "stopped"})
    assert "Tracking stopped early" in run.summary()
    assert check(run, "--max-peak=1TiB") == (1 if kept else 2)


@pytest.mark.parametrize(("owner", "name"), TRACE_FAULTS, ids=[name for _, name in TRACE_FAULTS])
def test_a_fault_in_a_trace_costs_no_step(owner, name, monkeypatch):
    run = watch_with_a_fault(owner, name, monkeypatch)
    assert list(run.steps().traced) == [False] * 4
    assert check(run, "--max-peak=1TiB") == 0


def test_a_fault_in_the_leak_search_costs_no_step_and_proves_no_absence_of_leaks(monkeypatch):
    with pytest.warns(MemcallbacksWarning, match="injected"), MemoryTracker(trace="none") as watching:
        for step in range(20):
            with watching.step():
                if step == 5:
                    monkeypatch.setattr(watcher, "VariableWalk", broken)
    run = watching.results
    assert (len(run.steps()), run.status) == (20, {0: "finished"})
    assert (check(run, "--max-peak=1TiB"), check(run, "--no-leaks")) == (0, 1)


def test_a_fault_before_anything_is_stored_is_told_too(monkeypatch):
    run = watch_with_a_fault(ranks, "agreement", monkeypatch)
    assert (run.path, run.status) == (None, {0: "stopped"})
    assert "injected" in run.summary()


def test_a_later_fit_does_not_hide_that_tracking_stopped(monkeypatch):
    watching = MemoryTracker(trace="none")
    with pytest.warns(MemcallbacksWarning, match="injected"), watching, monkeypatch.context() as patch:
        for _ in range(3):
            with watching.step():
                pass
            patch.setattr(writer.Writer, "append", broken)
    with watching, watching.step():
        pass
    assert (list(watching.results.steps().fit), watching.results.status) == ([0, 1], {0: "stopped"})
    assert check(watching.results, "--no-leaks") == 1


@pytest.mark.parametrize("call", ["_enable_profiler", "_enable_profiler_legacy", "_disable_profiler"])
def test_ctrl_c_just_as_a_recording_opens_or_closes_leaves_nothing_on(call, monkeypatch):
    real, before = getattr(torch._C._autograd, call), installed()

    def interrupted(*arguments):
        monkeypatch.setattr(torch._C._autograd, call, real)
        real(*arguments)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), MemoryTracker(trace=[1]) as watching:
        with watching.step():
            monkeypatch.setattr(torch._C._autograd, call, interrupted)
        with watching.step():
            pass
    assert installed() == before
    assert watching.results.status == {0: "interrupted"}


@pytest.mark.parametrize(("owner", "name"), [(tracker, "_watchers"), (level.CpuLevel, "rescan")])
def test_ctrl_c_while_the_tracker_starts_leaves_nothing_on(owner, name, monkeypatch):
    def interrupted(*_):
        monkeypatch.setattr(owner, name, real)
        raise KeyboardInterrupt

    watching, real, before = MemoryTracker(), getattr(owner, name), installed()
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt), watching:
        pass
    assert installed() == before
    assert watching.results.status == {0: "interrupted"}


def test_a_broken_watcher_costs_no_step_even_when_warnings_are_errors(monkeypatch, capsys):
    class Broken(base.Watcher):
        step_ended = close = broken

    monkeypatch.setattr(tracker, "_watchers", lambda fit: [Broken()])
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemcallbacksWarning)
        run, _ = watch()
    assert capsys.readouterr().err.count("injected") == 1
    assert len(run.steps()) == 4


def test_a_long_run_has_flat_memory_and_small_files():
    result = run_python(
        """
        import json, psutil
        from memcallbacks import MemoryTracker

        rss = []
        with MemoryTracker(trace="none", dirpath="run") as tracker:
            for step in range(100_000):
                with tracker.step():
                    if step in (5_000, 99_999):
                        rss.append(psutil.Process().memory_info().rss)
        on_disk = sum(file.stat().st_size for file in tracker.results.path.rglob("*.*"))
        print(json.dumps([rss[1] - rss[0], on_disk]))
        """
    )
    growth, on_disk = json.loads(result.stdout)
    assert growth < 4 * MIB
    assert on_disk < 25 * 100_000
    assert len(memcallbacks.load("run").steps()) == 100_000


def test_numpys_text_and_numbers_are_stored_as_plain_ones():
    stage, name = np.array(["val", "loss"])
    with MemoryTracker() as tracker, tracker.epoch(np.int64(2)):
        for number in np.arange(3):
            with tracker.step(stage, global_step=number), tracker.region(name):
                pass
    steps = tracker.results.steps()
    assert steps[["stage", "epoch", "global_step"]].to_numpy().tolist() == [["val", 2, n] for n in range(3)]
    assert list(tracker.results.regions()["region"]) == 3 * ["loss"]
