"""Levels and peaks, against arithmetic and independent counts."""

import gc
import json
import queue
import threading
import warnings

import numpy as np
import pytest
import torch

import memcallbacks
from benchmarks import workloads
from memcallbacks import MemoryTracker
from tests.jobs import nbytes, small_net, state_bytes, train_step
from tests.support import MIB, run_python

pytestmark = pytest.mark.usefixtures("engine")


def block(mib):
    return torch.ones(mib * MIB, dtype=torch.uint8)


def test_each_steps_peak_matches_an_independent_count_on_the_four_workloads():
    result = run_python(
        """
        import gc, json
        from benchmarks import workloads
        from memcallbacks import MemoryTracker
        from tests.jobs import counted_peaks

        results = {}
        for name in workloads.NAMES:
            counted = counted_peaks(lambda: workloads.build(name), 4)
            gc.collect()
            workload = workloads.build(name)
            with MemoryTracker(workload.model, workload.optimizer, trace=[0, 2]) as tracker:
                for _ in range(4):
                    with tracker.step():
                        workload.step()
            steps = tracker.results.steps()[["start_bytes", "peak_bytes", "peak_exact", "traced"]]
            results[name] = counted, steps.to_dict("list")
            del workload
            gc.collect()
        print(json.dumps(results))
        """
    )
    results = json.loads(result.stdout)
    for name, (counted, steps) in results.items():
        assert steps["peak_bytes"] == counted, name
        assert steps["traced"] == [True, False, True, False]
        assert all(steps["peak_exact"])
    conv3d = results["conv3d"][1]
    activations = 3 * 16 * 32**3 * 4  # all that a tracker which cannot see inside kernels reports
    unfolded_input = 16 * 3**3 * 32**3 * 4
    rise = conv3d["peak_bytes"][3] - conv3d["start_bytes"][3]
    assert rise == pytest.approx(activations + unfolded_input, rel=0.05)


def test_the_level_does_not_drift_over_a_thousand_steps():
    workload = workloads.build("mlp")
    with MemoryTracker(workload.model, workload.optimizer) as tracker:
        for _ in range(1000):
            with tracker.step():
                workload.step()
    steps = tracker.results.steps()
    grown = nbytes(parameter.grad for parameter in workload.model.parameters()) + state_bytes(
        workload.optimizer
    )
    assert set(steps.allocated_bytes) == {steps.start_bytes[0] + grown}
    assert steps.peak_bytes[1:].nunique() == 1
    assert steps.peak_exact.all()


@pytest.mark.parametrize("trace", ["all", "none"])
def test_a_block_older_than_the_tracker_leaves_the_level_at_the_right_moment(trace):
    older = block(8)
    with MemoryTracker(trace=trace) as tracker:
        first = block(1)
        del older
        second = block(4)
    step = tracker.results.steps().iloc[0]
    assert step.peak_bytes - step.start_bytes == (1) * MIB
    assert step.allocated_bytes - step.start_bytes == nbytes([first, second]) - 8 * MIB


@pytest.mark.parametrize("trace", ["all", "none"])
def test_a_block_born_under_an_earlier_tracker_is_freed_once(trace):
    with MemoryTracker():
        older = block(2)
    with MemoryTracker(trace=trace) as tracker:
        same_size = block(2)
        del older
    step = tracker.results.steps().iloc[0]
    assert step.peak_bytes - step.start_bytes == nbytes([same_size])
    assert step.allocated_bytes == step.start_bytes


def numpy_batch():
    return torch.from_numpy(np.ones(MIB, dtype=np.uint8))


def threads_batch():
    made = queue.Queue()
    thread = threading.Thread(target=lambda: made.put(block(1)))
    thread.start()
    thread.join()
    return made.get()


@pytest.mark.parametrize("make", [numpy_batch, threads_batch, lambda: block(1)])
def test_a_batch_counts_once_wherever_it_came_from(make):
    with MemoryTracker(trace=[2]) as tracker:
        with tracker.step():
            pass
        for _ in range(4):
            batch = make()
            with tracker.step(batch={"image": batch}):
                batch.sum()
            del batch
        with tracker.step():
            pass
    starts = tracker.results.steps().start_bytes
    assert list(starts - starts[0]) == [0, MIB, MIB, MIB, MIB, 0]
    inputs = tracker.results.tensors("start").query("category == 'input'")
    assert inputs[["tensor", "size_bytes"]].values.tolist() == [["batch['image']", MIB]]


def test_cycles_that_the_collector_frees_leave_no_drift():
    with warnings.catch_warnings(), MemoryTracker(trace=range(0, 40, 3)) as tracker:
        warnings.filterwarnings("ignore", ".*A list is in a reference cycle")  # unless the collector is quick
        for _ in range(40):
            with tracker.step():
                cycle = [block(1)]
                cycle.append(cycle)
        del cycle
        gc.collect()
        with tracker.step():
            pass
    steps = tracker.results.steps()
    assert steps.allocated_bytes.iloc[-1] == steps.start_bytes[0]


def test_a_small_epoch_after_a_large_one_has_a_lower_peak():
    with MemoryTracker() as tracker:
        for mib in (64, 2):
            with tracker.epoch():
                for index in range(3):
                    with tracker.step():
                        block(mib + index)
    epochs = tracker.results.epochs()
    assert list(epochs.peak_bytes - epochs.start_bytes) == [66 * MIB, 4 * MIB]
    assert list(epochs.peak_step) == [2, 5]
    assert list(epochs.delta_bytes) == [0, 0]


@pytest.mark.parametrize("after_step", [0, 1])
def test_a_peak_between_steps_is_the_epochs_and_the_runs(after_step):
    with MemoryTracker() as tracker, tracker.epoch():
        for index in range(2):
            with tracker.step():
                block(1)
            if index == after_step:
                block(16)
    run = tracker.results
    start = run.steps().start_bytes[0]
    assert run.steps().peak_bytes.max() == start + MIB
    assert run.epochs().peak_bytes[0] == run.peak().peak_bytes == start + 16 * MIB
    assert "between steps" in str(run.peak())


def test_an_untraced_peak_says_so_and_points_to_a_traced_step(engine):
    with MemoryTracker(trace=[0]) as tracker:
        for mib in (1, 8):
            with tracker.step():
                block(mib)
    peak = tracker.results.peak()
    assert (peak.step, peak.op, peak.highest_traced.step, peak.highest_traced.op) == (
        1,
        "aten::ones" if engine == "native" else None,
        0,
        "aten::ones",
    )
    assert "not traced" in str(peak)


def test_stages_have_their_own_epoch_rows_which_can_be_read_while_they_run():
    with MemoryTracker(trace="none") as tracker, tracker.epoch(7):
        for stage, mib in (("train", 4), ("val", 2), ("train", 3)):
            with tracker.step(stage):
                block(mib)
        during = tracker.results.epochs()
    for epochs in (during, tracker.results.epochs()):
        assert epochs[["epoch", "stage", "step_count"]].values.tolist() == [[7, "train", 2], [7, "val", 1]]
        assert list(epochs.peak_bytes - epochs.start_bytes) == [4 * MIB, 2 * MIB]


@pytest.mark.parametrize("trace", ["all", "none"])
def test_regions_nest_and_have_their_own_peaks(trace):
    with MemoryTracker(trace=trace) as tracker, tracker.region("whole loop"):
        with tracker.step():
            block(32)
            with tracker.region("outer"):
                kept = block(1)
                with memcallbacks.region("inner"):
                    block(4)
                block(2)
        del kept
    run = tracker.results
    regions = run.regions().set_index("region")
    assert list(regions.index) == ["whole loop", "outer", "inner"]
    assert list(regions.peak_bytes - regions.start_bytes) == [32 * MIB, 5 * MIB, 4 * MIB]
    assert list(regions.delta_bytes) == [0, MIB, 0]
    assert run.steps().peak_bytes[0] - run.steps().start_bytes[0] == 32 * MIB


def test_a_region_in_checkpointed_code_counts_once():
    def layer(inputs):
        with memcallbacks.region("layer"):
            return inputs.sin().cos()

    with MemoryTracker(trace="none") as tracker:
        inputs = torch.ones(8, requires_grad=True)
        torch.utils.checkpoint.checkpoint(layer, inputs, use_reentrant=False).sum().backward()
    assert list(tracker.results.regions().region) == ["layer"]


def test_a_region_does_nothing_without_a_tracker(tmp_path):
    with memcallbacks.region("alone"):
        assert not torch.autograd._profiler_enabled()
    assert not list(tmp_path.iterdir())


def test_a_second_block_adds_a_fit_to_the_same_run():
    model = small_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = MemoryTracker(model, optimizer)
    for _ in range(2):
        with tracker:
            for _ in range(2):
                with tracker.step():
                    train_step(model, optimizer)
    steps = memcallbacks.load("memory_logs").steps()
    assert steps[["step", "fit", "batch_idx"]].values.tolist() == [[0, 0, 0], [1, 0, 1], [2, 1, 0], [3, 1, 1]]
    assert steps.allocated_bytes.nunique() == 1


def test_a_view_that_cannot_say_whether_it_is_a_leaf_is_counted():
    base = torch.ones(MIB)
    view, _ = base.view(-1).requires_grad_().chunk(2)
    base.add_(1)
    with pytest.raises(RuntimeError, match="modified inplace"):
        view.is_leaf  # noqa: B018
    with MemoryTracker() as tracker, tracker.step():
        del base, view, _
    step = tracker.results.steps().iloc[0]
    assert step.start_bytes - step.allocated_bytes == 4 * MIB
