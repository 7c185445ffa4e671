"""Lasting rises: in real runs where a CPU can make them, else in tables built by hand."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker, Run
from memcallbacks.store.run_data import empty
from tests.diagnosis.healthy import RUNS, layers, loop
from tests.diagnosis.test_patterns import STEPS, by_hand, kinds
from tests.support import MIB
from tests.training import alarms, found, train

GIB = 1024 * MIB


def test_a_lasting_jump():
    run = train(lambda model, loss, step: step == 12 and setattr(model, "copy", torch.ones(2 * MIB)))
    jump = found(run, "jump")
    assert (jump.step, jump.size_bytes) == (12, 8 * MIB)
    assert len(alarms(run)) == 1


def test_optimizer_state_that_accumulated_gradients_put_off_is_no_jump():
    model = nn.Linear(1024, 1024)
    optimizer = torch.optim.AdamW(model.parameters())
    with MemoryTracker(model, optimizer) as tracker:
        for step in range(32):
            with tracker.step():
                model(torch.ones(4, 1024)).sum().backward()
                if step % 8 == 7:
                    optimizer.step()
                    optimizer.zero_grad()
    assert alarms(tracker.results) == []


def test_a_saw_is_no_leak_but_a_late_rise_is():
    assert kinds(allocated_bytes=GIB + STEPS % 100 * MIB) == []
    run = Run(by_hand(allocated_bytes=GIB + np.maximum(STEPS - 149, 0) * MIB, device_total_bytes=8 * GIB))
    leak = found(run, "leak")
    assert (leak.step, leak.size_bytes) == (150, 50 * MIB)
    assert "cuda:0 is full in about 4,100 steps" in leak.message


def test_reserved_that_grows_while_allocated_is_flat():
    run = Run(by_hand(reserved_bytes=5 * GIB + np.clip(STEPS // 50, 0, 2) * GIB))
    assert found(run, "fragmentation").size_bytes == 2 * GIB


def test_steps_that_are_slower_after_a_jump_or_with_retries():
    late, retried = STEPS >= 120, STEPS % 10 == 0
    assert kinds(allocated_bytes=GIB + late * GIB) == ["jump"]
    assert kinds(allocated_bytes=GIB + late * GIB, duration_s=0.1 + late * 0.05) == ["jump", "slowdown"]
    assert kinds(alloc_retries=retried * 1, duration_s=0.1 + retried * 0.3) == ["slowdown"]


def test_our_own_traced_steps_do_not_count_as_slow():
    traced = STEPS % 10 == 0
    columns = {"alloc_retries": traced * 1, "duration_s": 0.1 + traced * 0.3, "traced": traced}
    run = by_hand(**columns)
    run.traces = {int(step): {name: empty(name) for name in ("ops", "storages")} for step in STEPS[traced]}
    assert Run(run).findings().empty


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unfreezing once", "own state grows"),
        ("growing_batches doubling", "from 1024 x 384 to 2048 x 384"),
        ("progressive_resizing_inside_the_step", "same operators on larger tensors"),
        ("weight_average_that_starts_late", "a copy of the weights"),
        ("cache_with_few_keys of_two", "`cache`"),
    ],
)
def test_a_jump_that_the_run_explains_is_for_information(name, cause):
    jump = found(RUNS[name](), "jump")
    assert jump.severity == "info"
    assert cause in jump.message


def test_a_jump_beside_an_explained_one_is_still_a_warning():
    model = layers(2).requires_grad_(False)

    def change(step):
        model[-1 - step // 20].requires_grad_(True)
        if step == 30:
            model.extra = torch.ones(MIB // 2)

    jump = found(loop(model, before=change), "jump")
    assert (jump.severity, jump.step, jump.size_bytes) == ("warning", 30, 2 * MIB)


def test_larger_batches_explain_slower_steps_and_a_larger_cache():
    late = STEPS >= 120
    columns = {"peak_bytes": 4 * GIB + late * GIB // 2, "reserved_bytes": 5 * GIB + late * 4 * GIB}
    run = by_hand(duration_s=0.1 + late * 0.05, **columns)
    assert set(Run(run).findings().query("severity != 'info'")["kind"]) == {"jump", "slowdown"}
    shapes = pa.array([[8, 1024 if is_late else 512] for is_late in late])
    run.logs["steps"] = run.logs["steps"].append_column("batch_shape", shapes)
    findings = Run(run).findings()
    assert dict(zip(findings["kind"], findings["severity"], strict=True)) == dict.fromkeys(
        ["jump", "fragmentation"], "info"
    )


@pytest.mark.parametrize(("total", "severity"), [(80, "info"), (8, "warning")])
def test_a_cache_that_random_lengths_fill_is_a_warning_once_the_device_is_nearly_full(total, severity):
    peaks = 4 * GIB - STEPS % 7 * 100 * MIB
    reserved = 5 * GIB + np.clip(STEPS // 50, 0, 2) * GIB
    run = Run(by_hand(peak_bytes=peaks, reserved_bytes=reserved, device_total_bytes=total * GIB))
    assert found(run, "fragmentation").severity == severity


def test_stairs_with_no_holder_have_a_forecast_in_epochs():
    run = Run(by_hand(allocated_bytes=GIB + STEPS // 50 * 128 * MIB, device_total_bytes=8 * GIB))
    assert len(alarms(run)) == 1
    assert "cuda:0 is full in about 32 epochs" in found(run, "leak").message
