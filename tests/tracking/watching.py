"""A small fit under a tracker, into which a test can put a fault."""

import pytest
import torch

from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.cli import main
from tests.jobs import installed, small_net, train_step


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
