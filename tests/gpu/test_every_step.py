"""The recorder on CUDA, where backward has a thread of its own and the allocator a cache."""

import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker
from tests.capture.native.programs import (
    ODD_STEP,
    PLACE,
    STEPS,
    SURPRISES,
    assert_same_answers,
    both_ways,
    rows,
    train,
)
from tests.gpu.tracking import DEVICE, empty, stack, track
from tests.support import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("workspace_bytes")]


def test_a_repeat_has_the_rows_and_the_reserved_level_of_a_trace():
    run, reference = both_ways(None, DEVICE)
    assert run.steps().same_as_step[3:].notna().all()
    assert_same_answers(run, reference, STEPS - 1)
    ops = run.ops(step=STEPS - 1)
    assert set(ops.reserved_bytes) == {run.steps().reserved_bytes[STEPS - 1]}
    assert ops.active_bytes.isna().all()


@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_step_that_leaves_the_routine_anywhere_has_its_whole_trace(surprise):
    run, reference = both_ways(surprise, DEVICE)
    assert (run.peak().step, run.peak().traced) == (ODD_STEP, True)
    assert_same_answers(run, reference, ODD_STEP)
    assert run.ops(step=ODD_STEP).reserved_bytes.max() == run.steps().peak_reserved_bytes[ODD_STEP]


@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_step_with_no_trace_knows_where_its_peak_fell(surprise):
    run, reference = (train(surprise, DEVICE, trace=trace) for trace in ([], "all"))
    assert rows(run.steps(), " ".join(PLACE)) == rows(reference.steps(), " ".join(PLACE))


@pytest.mark.parametrize("trace", ["auto", "none"])
def test_without_resets_allocated_and_reserved_peaks_are_exact(trace):
    anchor, sizes = empty(512), iter([100, 20, 40, 20, 20, 20, 60, 0])
    empty(1000 * MIB)  # so the counters have higher peaks, and cannot tell
    torch.cuda.empty_cache()
    mark = torch.cuda.max_memory_allocated()

    def work():
        empty(next(sizes) * MIB, anchor.device)
        torch.cuda.empty_cache()

    steps = track(work, steps=8, trace=trace, reset_peaks=False, devices=[DEVICE]).steps()
    expected = [size * MIB for size in (100, 20, 40, 20, 20, 20, 60, 0)]
    assert list(steps.peak_bytes - steps.start_bytes) == expected
    assert list(steps.peak_reserved_bytes - steps.start_reserved_bytes) == expected
    assert steps.peak_exact.all()
    assert torch.cuda.max_memory_allocated() == mark


def test_two_trackers_both_have_exact_peaks():
    anchor = empty(512)
    with MemoryTracker(devices=[DEVICE]) as first, MemoryTracker(devices=[DEVICE]) as second:
        for size in (900, 100, 500):
            with first.step(), second.step():
                empty(size * 1024, anchor.device)
    for run in (first.results, second.results):
        assert list(run.steps().eval("peak_bytes - start_bytes") // 1024) == [900, 100, 500]
        assert run.steps().peak_exact.all()
        assert run.top_ops(step=2).alloc_bytes[0] == 500 * 1024


def test_data_parallel_has_its_forward_pass_by_module_on_each_device(second_device):
    model, batch = nn.DataParallel(stack(2), [0, 1]), torch.ones(512, 256, device=DEVICE)
    run = track(lambda: model(batch).sum().backward(), model, steps=6, reset_peaks=False)
    assert run.steps().peak_exact.all()
    for device in (DEVICE, second_device):
        ops = run.ops(step=2, device=device)
        forward = ops.query("op == 'aten::linear' and phase == 'forward'")
        assert rows(forward, "module alloc_bytes") == [["0", 256 * 256 * 4], ["2", 256 * 256 * 4]]
        assert list(ops.query("op == 'aten::threshold_backward'").module) == ["3", "1"]
        assert ops.peak_bytes.max() == run.steps(device=device).set_index("step").peak_bytes[2]


def test_a_thread_that_prepares_batches_on_the_host_adds_no_rows_and_spoils_no_repeat():
    model = stack(2)
    loader = torch.utils.data.DataLoader(torch.ones(40 * 8, 256), 8, num_workers=1, pin_memory=True)
    with MemoryTracker(model, devices=[DEVICE]) as tracker:
        for batch in loader:
            with tracker.step():
                model(batch.to(DEVICE)).sum().backward()
    steps = tracker.results.steps()
    assert steps.traced.sum() == 3
    assert steps.same_as_step[3:].notna().all()
    assert "aten::pin_memory" not in set(tracker.results.ops().op)
