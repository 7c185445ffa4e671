"""NVTX ranges of real training, as a fake of the NVTX library receives them."""

import pytest
import torch
from torch import nn

import memcallbacks
from tests.gpu.tracking import track, track_with_messages


class FakeNvtx:
    def __init__(self):
        self.log = []

    def rangeStartA(self, name):
        self.log.append(f"+{name}")
        return len(self.log) - 1

    def rangeEnd(self, number):
        self.log.append(f"-{self.log[number][1:]}")


@pytest.fixture
def nvtx(monkeypatch):
    monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", fake := FakeNvtx())
    return fake


@pytest.mark.parametrize("with_closure", [False, True])
def test_steps_phases_and_regions_are_marked_in_order(nvtx, with_closure):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())

    def closure():
        with memcallbacks.region("loss"):
            loss = model(torch.ones(2)).sum()
        loss.backward()

    track(lambda: optimizer.step(closure if with_closure else closure()), model, steps=2, nvtx=True)
    phases = ["+forward", "+loss", "-loss", "-forward", "+backward", "-backward", "+optimizer", "-optimizer"]
    assert nvtx.log[-20:] == [
        mark for n in (0, 1) for mark in (f"+train step {n}", *phases, f"-train step {n}")
    ]


def test_every_range_ends_and_nothing_stays_installed_after_an_exception(nvtx):
    before = dict(vars(torch.profiler.record_function))

    def fail(_):
        raise ZeroDivisionError

    weight = torch.ones((), requires_grad=True)
    weight.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        track(lambda: (weight * 2).backward(), nvtx=True)
    assert "+backward" in nvtx.log
    assert sorted(m[1:] for m in nvtx.log if m[0] == "+") == sorted(m[1:] for m in nvtx.log if m[0] == "-")
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
    assert vars(torch.profiler.record_function) == before


def test_marks_cause_no_recompile_and_no_graph_break(nvtx):
    from torch._dynamo.eval_frame import skip_code
    from torch._dynamo.utils import counters

    def compilations(**options):
        torch._dynamo.reset()
        counters.clear()
        for method in (FakeNvtx.rangeStartA, FakeNvtx.rangeEnd):  # the real ones are C, which is not compiled
            skip_code(method.__code__)
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())

        @torch.compile(backend="eager")
        def step():
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()

        step()
        track(step, model, steps=2, trace="none", devices=[], **options)
        step()
        return dict(counters["frames"]), sum(counters["graph_break"].values())

    compilations()  # in torch 2.6, a process's first has more frames
    assert compilations(nvtx=True) == compilations()
    assert nvtx.log.count("+backward") == 2


def test_a_build_without_nvtx_gets_one_message(nvtx):
    def missing(_):
        raise RuntimeError("NVTX functions not installed. Are you sure you have a CUDA build?")

    nvtx.rangeStartA = missing
    run, (message,) = track_with_messages(lambda: None, steps=2, nvtx=True, trace="none")
    assert "Nothing is marked" in message
    assert len(run.steps()) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_still_compiles_a_record_function(nvtx):
    def double(value):
        with torch.autograd.profiler.record_function("double"):
            return value * 2

    results = []
    track(lambda: results.append(torch.jit.script(double)(torch.ones(())).item()), nvtx=True, trace="none")
    assert results == [2]
