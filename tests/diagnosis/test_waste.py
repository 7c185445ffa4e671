"""Waste in a steady step. Each saving is held against a run without the waste."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker
from tests.savings.jobs import small_llama
from tests.support import MIB
from tests.training import found, line_of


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


def test_the_saving_from_a_foreach_optimizer_is_what_a_fused_one_saves():
    model, inputs = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))), torch.ones(4, 256)
    before, run = peak_and_findings(model, inputs, foreach=True)
    after, fixed = peak_and_findings(model, inputs, fused=True)
    assert found(run, "foreach").size_bytes == pytest.approx(before - after, rel=0.01)
    assert "foreach" not in set(fixed.findings()["kind"])


def test_a_large_workspace():
    inputs = torch.ones(2048, 1024)
    with MemoryTracker() as tracker:
        inputs.logsumexp(0)  # subtracts the maximum from a copy
    workspace = found(tracker.results, "workspace")
    assert workspace.size_bytes == pytest.approx(inputs.nbytes, rel=0.01)
    assert "aten::logsumexp" in workspace.message


def test_workspaces_that_are_large_only_together():
    model, inputs = (
        nn.Sequential(*(nn.Conv3d(8, 8, 3, padding=1) for _ in range(2))),
        torch.ones(1, 8, 24, 24, 24),
    )
    workspace = found(peak_and_findings(model, inputs)[1], "workspace")
    unfolded = 27 * inputs.nbytes
    assert unfolded - 2 * inputs.nbytes <= workspace.size_bytes <= unfolded + inputs.nbytes
    assert "batch of two" in workspace.advice
    # Backward unfolds twice, one after the other.
    taken = float(re.search(r"takes ([\d.]+) MiB", workspace.message)[1]) * MIB
    assert unfolded - inputs.nbytes <= taken <= unfolded + inputs.nbytes
    assert peak_and_findings(model, inputs.repeat(2, 1, 1, 1, 1))[0] < workspace.size_bytes


def check_waste(make, inputs, kind, change):
    """`make(fixed)` gives a model. The finding and the row both have the true saving, and go with the fix."""
    before, run = peak_and_findings(make(False), inputs)
    after, fixed = peak_and_findings(make(True), inputs)
    finding = found(run, kind)
    assert finding.size_bytes == pytest.approx(before - after, rel=0.05)
    assert run.savings().set_index("change").at[change, "saving_bytes"] == finding.size_bytes
    assert kind not in set(fixed.findings()["kind"])
    assert change not in set(fixed.savings()["change"])
    return finding


def layers(count, width=256):
    return nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(width, width), nn.GELU())))


class Distilled(nn.Module):
    def __init__(self, fixed, teacher_first):
        super().__init__()
        self.student, self.teacher = layers(2), layers(8)
        self.fixed, self.teacher_first = fixed, teacher_first

    def teach(self, inputs):
        with torch.set_grad_enabled(not self.fixed):
            return self.teacher(inputs)  # the teacher's line

    def forward(self, inputs):
        if self.teacher_first:
            target, output = self.teach(inputs), self.student(inputs)
        else:
            output, target = self.student(inputs), self.teach(inputs)
        return nn.functional.mse_loss(output, target.detach())


@pytest.mark.parametrize("teacher_first", [True, False])
def test_a_graph_that_backward_never_uses(teacher_first, engine):
    finding = check_waste(
        lambda fixed: Distilled(fixed, teacher_first), torch.ones(1024, 256), "unused_graph", "no_grad"
    )
    assert "`teacher`" in finding.message
    assert "the teacher's line" in line_of(finding.source)


def test_features_that_a_frozen_model_hands_on_are_no_unused_graph():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.head = layers(8).requires_grad_(False), nn.Linear(256, 1)

        def forward(self, inputs):
            features = [inputs]
            for layer in self.frozen:
                features.append(layer(features[-1]))
            return self.head(features[-1])

    assert peak_and_findings(Features(), torch.ones(1024, 256))[1].findings().empty


class Decoder(nn.Module):
    def __init__(self, fixed, way):
        super().__init__()
        self.start, self.cell = (
            nn.Parameter(torch.ones(512)),
            nn.Linear(512, 512).requires_grad_(way != "frozen"),
        )
        self.fixed, self.way = fixed, way
        if fixed and way == "frozen":
            self.cell.bfloat16()

    def forward(self, state):
        state, weight = (state * self.start).bfloat16(), self.cell.weight
        weight = weight.bfloat16() if self.fixed and self.way == "by hand" else weight
        with torch.autocast("cpu", cache_enabled=self.fixed or self.way != "uncached"):
            for _ in range(30):
                state = state @ weight.bfloat16() if self.way == "by hand" else self.cell(state)
        return state


@pytest.mark.parametrize(
    ("way", "advice"), [("uncached", "cache_enabled"), ("by hand", "once"), ("frozen", "'cell'")]
)
def test_a_weight_that_is_cast_again_and_again(way, advice):
    finding = check_waste(
        lambda fixed: Decoder(fixed, way), torch.ones(2, 512), "repeated_casts", "cast_once"
    )
    assert "`cell.weight` is cast 30 times" in finding.message
    assert advice in finding.advice


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_that_is_switched_on_and_never_runs():
    class Wrapped(nn.Module):
        def __init__(self, fixed):
            super().__init__()
            self.llama = small_llama("cpu", vocabulary=100).train(fixed)
            self.llama.gradient_checkpointing_enable()

        def forward(self, tokens):
            return self.llama(tokens, labels=tokens, use_cache=False).loss

    finding = check_waste(Wrapped, torch.ones(4, 64, dtype=torch.long), "idle_checkpointing", "checkpointing")
    assert finding.severity == "warning"
    assert "`eval()`" in finding.message
    assert "model.train()" in finding.advice


def test_checkpointing_that_only_a_config_asks_for():
    model = layers(8)
    model.config = SimpleNamespace(gradient_checkpointing=True)
    finding = found(peak_and_findings(model, torch.ones(1024, 256))[1], "idle_checkpointing")
    assert "eval()" not in finding.message
    assert "checkpoint_sequential" in finding.advice
