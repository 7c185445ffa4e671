"""Predicted time, on a clock that moves only where a test says that work takes time."""

import time

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from memcallbacks.planning.checkpoints import plan_checkpoints
from memcallbacks.planning.probe import calibration, marks, observers
from memcallbacks.planning.recompute import module_spans, op_spans, slots
from tests.clock import TICK_S
from tests.planning import models
from tests.planning.harness import seed_all, state_of

CPU = torch.device("cpu")


@pytest.fixture
def slow(clock, monkeypatch):
    """Makes a method take that many seconds, on a machine that has not been calibrated yet."""
    monkeypatch.setattr(calibration, "_known", {})
    monkeypatch.setattr(calibration, "_ROUNDS", 1)

    def slow(owner, name, seconds):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (clock.sleep(seconds), method(*a, **k))[1])

    return slow


def seconds_of_a_step(clock, loss, batch):
    began = clock.now
    loss(batch).backward()
    return clock.now - began


@pytest.mark.parametrize(
    ("level", "owner", "name"),
    [
        ("module", slots.Tape, "__init__"),
        ("module", module_spans._ModuleTape, "record"),
        ("op", op_spans._OpTape, "record"),
        ("op", op_spans._RecordedOp, "run"),
        ("op", op_spans._Mode, "__torch_dispatch__"),
        ("op", op_spans._Mode, "pack"),
        ("op", slots.Slot, "fill"),
    ],
)
def test_the_recomputer_s_own_work_is_priced_as_it_is_on_this_machine(clock, slow, level, owner, name):
    model, loss, batch = models.supervised(nn.Sequential(*(nn.GELU() for _ in range(12))), 4096, 4)
    model.register_parameter("unused", nn.Parameter(torch.ones(1)))
    batch.requires_grad_()
    slow(owner, name, 1)
    plan = plan_checkpoints(model, loss, batch, level=level)
    with plan.apply(model):
        measured = seconds_of_a_step(clock, loss, batch)
    assert measured >= 1
    assert plan.predicted_extra_time_s == pytest.approx(measured, abs=0.05)


def test_a_machine_that_has_slowed_down_since_its_calibration_is_priced_as_it_is_now(
    clock, slow, monkeypatch
):
    model, loss, batch = models.mlp(4)
    slow(slots.Tape, "__init__", 1)
    before = plan_checkpoints(model, loss, batch)
    monkeypatch.setattr("tests.clock.TICK_S", 2 * TICK_S)
    now = plan_checkpoints(model, loss, batch)
    assert now.predicted_extra_time_s == pytest.approx(2 * before.predicted_extra_time_s, rel=0.01)


def test_time_is_extended_in_a_line_from_smaller_batches(clock):
    model, loss, batch = models.mlp(2, rows=64)
    model.register_forward_pre_hook(lambda _, args: clock.sleep(100 + len(args[0])))
    plan = plan_checkpoints(model, loss, batch, probe_batches=[batch[:4], batch[:8]])
    assert plan.step_time_s == pytest.approx(164, abs=0.05)


def test_a_thread_that_only_the_probe_adds_does_not_shorten_the_time(clock):
    model, loss, batch = models.supervised(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh()), 16, 2, 8, 8)
    model.register_forward_pre_hook(lambda _, args: clock.sleep(len(args[0]) / torch.get_num_threads()))
    plan = plan_checkpoints(model, loss, batch, probe_batches=[batch[:2], batch[:4]])
    assert plan.step_time_s == pytest.approx(16, abs=0.05)


@pytest.mark.parametrize("level", ["module", "op"])
def test_the_calibration_leaves_no_mark_and_is_made_once_for_each_clock(slow, monkeypatch, level):
    seed_all()
    before, calls = state_of(nn.Module()), []
    with (
        register_module_forward_pre_hook(lambda *_: calls.append("hook")),
        torch.autograd.graph.saved_tensors_hooks(calls.append, calls.append),
        torch.inference_mode(),
    ):
        calibration.costs_on(CPU, level, 1)

    assert (state_of(nn.Module()), calls) == (before, [])
    with monkeypatch.context() as patch:
        patch.delattr(calibration, "_calibrate")
        calibration.costs_on(CPU, level, 1)
    monkeypatch.setattr(marks, "time", time)
    calibration.costs_on(CPU, level, 1)
    assert len(calibration._known) == 2


@pytest.mark.parametrize("level", ["module", "op"])
def test_watching_a_step_does_not_count_as_its_time(clock, slow, level):
    model, loss, batch = models.resnet(1)
    model.register_forward_pre_hook(lambda *_: clock.sleep(100))
    model[0].weight.register_hook(lambda _: clock.sleep(200))
    slow(observers.CallObserver, "intercept", 1)
    slow(observers.OpObserver, "intercept", 1)
    assert plan_checkpoints(model, loss, batch, level=level).step_time_s == pytest.approx(300, abs=0.05)


def test_the_cache_is_off_while_a_step_is_timed():
    model, loss, batch = models.gpt(layers=1, use_cache=True)
    caches = []
    model.transformer.h[0].register_forward_pre_hook(lambda _, args: caches.append(args[1]))
    plan_checkpoints(model, loss, batch)
    assert caches == [None] * 5


def test_a_backward_pass_that_fails_on_zeros_is_timed_under_the_probe(clock):
    class Inverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            clock.sleep(100)
            return torch.linalg.inv(*ctx.saved_tensors) @ gradient

    model = nn.Sequential(nn.Linear(4, 4), models.Lambda(Inverse.apply))
    assert plan_checkpoints(*models.supervised(model, 4, 4)).step_time_s == pytest.approx(100, abs=0.05)
