"""What only the profiler engine has to cope with: one slot, private calls and unseen threads."""

import sys

import pytest
import torch
from torch.profiler import profile, schedule
from torch.testing._internal.two_tensor import TwoTensor

from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.capture.profiler import cpu_level, event_tree, recordings
from tests.jobs import installed, train_step
from tests.support import MIB
from tests.tracking.watching import broken, job, rises, watch, watch_with_a_fault

pytestmark = pytest.mark.usefixtures("on_profiler")


@pytest.fixture
def as_first_fit(monkeypatch):
    """Untraced steps get light recordings from the start, whatever earlier tests have recorded."""
    monkeypatch.setattr(cpu_level.CpuLevel, "needs_addresses", False)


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


@pytest.mark.parametrize("name", ["_ExtraFields_PyCall", "_ExtraFields_TorchOp", "_TensorMetadata"])
def test_a_missing_profiler_type_costs_only_the_traces(name, monkeypatch):
    expected = rises(watch(trace="none")[0])
    monkeypatch.delattr(torch._C._profiler, name)
    with pytest.warns(MemcallbacksWarning, match=f"{name}.*goes on"):
        run, _ = watch()
    assert (rises(run), run.status) == (expected, {0: "finished"})


@pytest.mark.parametrize("for_their_profiler", [False, True])
def test_a_recording_that_fails_as_it_closes_costs_only_the_traces(
    for_their_profiler, monkeypatch, as_first_fit
):
    disable = torch._C._autograd._disable_profiler

    def fail():  # as torch 2.6 does now and then, when Python threads end during a step
        disable()
        raise RuntimeError("Python replay stack is empty")

    message = "your own profiler" if for_their_profiler else "stack is empty.*goes on"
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


@pytest.mark.parametrize("call", ["_enable_profiler", "_enable_profiler_legacy", "_disable_profiler"])
def test_ctrl_c_just_as_a_recording_opens_or_closes_leaves_nothing_on(call, monkeypatch, as_first_fit):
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


def test_ctrl_c_as_a_traces_events_are_let_go_leaves_nothing_on(monkeypatch):
    real, before = torch._C._autograd._enable_profiler_legacy, installed()

    def interrupted(*arguments):
        monkeypatch.setattr(torch._C._autograd, "_enable_profiler_legacy", real)
        real(*arguments)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), MemoryTracker():
        monkeypatch.setattr(torch._C._autograd, "_enable_profiler_legacy", interrupted)
    assert installed() == before


@pytest.mark.parametrize(
    ("owner", "name", "status"),
    [
        (cpu_level.CpuLevel, "rescan", "stopped"),
        (recordings.LightRecording, "sizes", "stopped"),
        (recordings.DetailedRecording, "read", "finished"),
    ],
)
def test_a_fault_in_a_recording_is_told_by_the_run(owner, name, status, monkeypatch, as_first_fit):
    assert watch_with_a_fault(owner, name, monkeypatch).status == {0: status}


def test_on_a_cpu_rank_no_level_is_exact_and_only_traced_steps_have_one(monkeypatch):
    """gloo's threads free blocks that no recording sees."""
    monkeypatch.setattr("memcallbacks.capture.ranks.count", lambda: 2)
    steps = watch(trace=[1, 3])[0].steps()
    assert list(steps.peak_bytes.notna()) == list(steps.traced) == [False, True, False, True]
    assert not steps.peak_exact.any()


def test_a_step_that_peaks_higher_has_the_next_one_traced():
    with MemoryTracker() as watching:
        for size in [1] * 10 + [8] * 5:
            with watching.step():
                torch.empty(size * MIB, dtype=torch.uint8)
    assert list(watching.results.steps().query("traced").step) == [0, 1, 2, 11]


def modules_by_step(run):
    return {step: set(rows.module.dropna()) for step, rows in run.ops().groupby("step")}


@pytest.mark.parametrize(("faults", "named"), [(1, [1, 2, 3]), (4, [])])
def test_a_fault_in_closing_costs_that_trace_and_only_a_second_one_the_stacks(faults, named, monkeypatch):
    disable, left = torch._C._autograd._disable_profiler, iter(range(faults, -99, -1))

    def close():  # as CPython 3.12.0 to 3.12.4 makes it fail
        has_tracer, result = sys.getprofile() is not None, disable()
        if has_tracer and next(left) > 0:
            raise RuntimeError("Python replay stack is empty")
        return result

    model, optimizer = job()
    with pytest.warns(MemcallbacksWarning, match="stack is empty|keeps failing"):  # noqa: SIM117
        with MemoryTracker(model, optimizer, trace="all") as watching:
            for _ in range(4):
                with watching.step():
                    monkeypatch.setattr(torch._C._autograd, "_disable_profiler", close)
                    train_step(model, optimizer)
    modules = modules_by_step(watching.results)
    assert list(modules) == [*range(min(faults, 2), 4)]
    assert [step for step in modules if modules[step]] == named


@pytest.mark.parametrize("wrapped", [False, True])
def test_tensors_can_be_swapped_in_a_traced_step(wrapped, monkeypatch):
    layer = torch.nn.Linear(8, 8).requires_grad_(False)
    if wrapped:  # as quantized weights are, which `to` always swaps
        layer.weight = torch.nn.Parameter(TwoTensor(layer.weight.data, layer.weight.data.clone()), False)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", not wrapped)
    before = installed()
    with pytest.warns(MemcallbacksWarning, match="swap_tensors"), MemoryTracker(layer) as watching:
        for _ in range(3):
            with watching.step():
                layer.float()(torch.ones(8))
                layer.bfloat16()
    assert (layer.weight.dtype, installed()) == (torch.bfloat16, before)
    assert list(watching.results.steps().traced) == [False, True, True]


def doubled(tensor):
    for _ in range(20):
        tensor = tensor * 2
    return tensor


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("inside", ["vmap", "csr"])
def test_no_figure_has_the_tensors_that_shapes_keep_alive(inside):
    data = torch.ones(512, 512) if inside == "vmap" else torch.ones(512, 512).to_sparse_csr()
    size = MIB if inside == "vmap" else 3 * MIB + 513 * 8  # with an int64 for each value and each row
    with pytest.warns(MemcallbacksWarning, match="no shapes"), MemoryTracker() as watching:
        for _ in range(4):
            with watching.step():
                (torch.vmap(doubled) if inside == "vmap" else doubled)(data)
    steps = watching.results.steps()
    assert list(steps.peak_bytes.notna()) == [False, True, True, True]
    assert steps.allocated_bytes.nunique() == 1
    assert all(2 * size <= rise <= 3 * size + 64 for rise in rises(watching.results)[1:])


def test_a_rank_with_no_traces_never_starts_kineto(monkeypatch):
    monkeypatch.setattr("memcallbacks.capture.ranks.count", lambda: 2)
    monkeypatch.setattr(torch._C._autograd, "_prepare_profiler", broken)
    assert len(watch(trace="none")[0].steps()) == 4


@pytest.mark.parametrize("trace", [[], "none"])
def test_a_free_that_may_be_an_older_blocks_or_a_new_ones_is_told_by_its_address_or_not_exact(trace):
    with MemoryTracker():
        left_behind = torch.empty(MIB, dtype=torch.uint8)
    older = torch.empty(MIB, dtype=torch.uint8)  # unlike that one, it gets no report of its free
    with MemoryTracker(trace=trace) as watching:
        new = torch.empty(MIB, dtype=torch.uint8)
        del older, new, left_behind
    step = watching.results.steps().iloc[0]
    assert step.peak_exact == (trace != "none")
    assert step.start_bytes - step.allocated_bytes == 2 * MIB or not step.peak_exact
