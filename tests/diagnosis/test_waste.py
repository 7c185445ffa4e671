"""Waste in a steady step. Each saving is held against a run without the waste."""

import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker
from tests.support import MIB
from tests.training import found


def peak_and_findings(model, inputs, late_zero_grad=False, **optimizer_options):
    optimizer = torch.optim.Adam(model.parameters(), **optimizer_options)
    optimizer = torch.optim.SGD(model.parameters()) if not optimizer_options else optimizer
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(3):
            with tracker.step():
                loss = model(inputs).sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if not late_zero_grad:
                    optimizer.zero_grad()
    optimizer.zero_grad()
    return tracker.results.peak().peak_bytes, tracker.results


class Wide(nn.Linear):
    """Its forward pass has the step's peak."""

    def forward(self, inputs):
        return super().forward(inputs) * torch.ones(4 * MIB).mean()


def test_the_saving_from_freeing_old_gradients_is_what_doing_so_saves():
    model, inputs = Wide(1024, 1024), torch.ones(4, 1024)
    before, run = peak_and_findings(model, inputs, late_zero_grad=True)
    after, fixed = peak_and_findings(model, inputs)
    assert found(run, "old_gradients").size_bytes == before - after == 1025 * 1024 * 4
    assert fixed.findings().empty


def test_the_saving_from_a_foreach_optimizer_is_about_what_turning_it_off_saves():
    model, inputs = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))), torch.ones(4, 256)
    before, run = peak_and_findings(model, inputs, foreach=True)
    after, fixed = peak_and_findings(model, inputs, foreach=False)
    assert found(run, "foreach").size_bytes == pytest.approx(before - after, rel=0.1)
    assert "foreach" not in set(fixed.findings()["kind"])


def test_a_large_workspace():
    inputs = torch.ones(2048, 1024)
    with MemoryTracker() as tracker:
        inputs.logsumexp(0)  # subtracts the maximum from a copy
    workspace = found(tracker.results, "workspace")
    assert workspace.size_bytes == pytest.approx(inputs.nbytes, rel=0.01)
    assert "aten::logsumexp" in workspace.message
