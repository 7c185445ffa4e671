"""Lasting rises: in real runs where a CPU can make them, else in tables built by hand."""

import numpy as np
import torch
from torch import nn

from memcallbacks import MemoryTracker, Run
from memcallbacks.store.run_data import empty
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
