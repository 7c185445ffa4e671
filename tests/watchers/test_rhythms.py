"""Leaks that grow once an epoch, begin late, or come beside something harmless."""

import copy
import random
import re
import warnings

import numpy as np
import pytest
import torch

from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.watchers.leaks import alarm
from tests.diagnosis.healthy import layers, loop
from tests.support import MIB
from tests.training import HIDDEN_BYTES, WIDTH, Net, alarms, found, train


def snapshot():
    return torch.ones(MIB)


def each_epoch(keep, steps, epochs, *, every=1, start=0, validation=0):
    """Call `keep(model)` as some epochs end."""
    numbers = iter(range(epochs))

    def end(model, tracker):
        for _ in range(validation):
            with tracker.step("val"):
                pass
        if (epoch := next(numbers)) >= start and (epoch - start) % every == 0:
            keep(model)

    return train(None, steps, epochs=epochs, each_epoch=end, rows=lambda step: 8)


def leak_in(run_it, *arguments, **options):
    with pytest.warns(MemcallbacksWarning, match="memory is leaking"):
        run = run_it(*arguments, **options)
    assert len(alarms(run)) == 1
    return found(run, "leak")


@pytest.fixture
def room(monkeypatch):
    monkeypatch.setattr(alarm, "host_room", lambda: 1200 * MIB)


@pytest.fixture
def unseen(monkeypatch):
    """A list that no variable of ours leads to."""
    monkeypatch.setattr(random, "unsearched", [], raising=False)


@pytest.mark.parametrize(("steps", "epochs"), [(1, 5), (2, 4), (2, 20), (100, 4)])
def test_a_tensor_an_epoch(steps, epochs, room):
    leak = leak_in(each_epoch, lambda model: model.outputs.append(snapshot()), steps, epochs)
    assert (leak.holder, leak.size_bytes, leak.step) == ("self.outputs", epochs * 4 * MIB, steps - 1)
    assert f"one 4.0 MiB tensor an epoch. It has grown since step {steps - 1} (epoch 0)." in leak.message
    assert "full in about 300 epochs" in leak.message


@pytest.mark.parametrize(
    ("keep", "gain"),
    [
        (lambda m: m.outputs.append(copy.deepcopy(m.state_dict())), "4 tensors (258.0 KiB) an epoch"),
        (
            lambda m: m.outputs.extend(m.hidden.repeat(8, 1) for _ in range(8)),
            "8 tensors (512.0 KiB) an epoch",
        ),
        (lambda m: m.outputs.append(np.ones(MIB, np.uint8)), "1.0 MiB of arrays, bytes or text an epoch"),
        (
            lambda m: setattr(m, "bank", torch.cat([vars(m).get("bank", torch.ones(0)), snapshot()])),
            "4.0 MiB an",
        ),
    ],
)
def test_other_gains_of_an_epoch(keep, gain):
    assert f"gains {gain}" in leak_in(each_epoch, keep, 5, 5, validation=2).message


def test_a_snapshot_every_third_epoch_from_a_late_one_on(room):
    leak = leak_in(each_epoch, lambda model: model.outputs.append(snapshot()), 3, 31, every=3, start=20)
    assert "one 4.0 MiB tensor every 3 epochs. It has grown since step 62 (epoch 20)." in leak.message
    assert "full in about 900 epochs" in leak.message


def test_a_loop_that_marks_no_epochs_gets_the_period_in_steps():
    leak = leak_in(train, lambda model, loss, step: step % 15 == 14 and model.outputs.append(snapshot()), 65)
    assert "one 4.0 MiB tensor every 15 steps" in leak.message
    assert leak.step == 14


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 2, "epochs": 4}, "4.0 MiB an epoch since step 1 (epoch 0)"),
        (
            {"steps": 6, "epochs": 14, "every": 3, "start": 2},
            "4.0 MiB every 3 epochs since step 17 (epoch 2)",
        ),
    ],
)
def test_growth_by_the_epoch_that_no_variable_holds(options, words, unseen):
    run = each_epoch(lambda model: random.unsearched.append(snapshot()), **options)
    assert words in found(run, "leak").message
    assert len(alarms(run)) == 1


@pytest.mark.parametrize("earlier", [0, 10])
def test_a_late_leak_says_since_when_although_validation_and_older_items_come_in(earlier):
    model = Net()
    model.outputs += [torch.ones(4) for _ in range(earlier)]

    def validate(model, tracker):
        for _ in range(10):
            with tracker.step("val"):
                pass

    def keep(model, loss, step):
        if step >= 27:
            model.outputs.append(model.hidden)

    leak = leak_in(train, keep, 10, epochs=5, each_epoch=validate, model=model)
    assert leak.step == 27 + 2 * 10
    assert "since step 47." in leak.message


@pytest.mark.parametrize("is_named", [True, False])
def test_a_leak_beside_unfreezing(is_named, unseen):
    model, kept = layers(5).requires_grad_(False), []
    with warnings.catch_warnings(record=True):
        run = loop(
            model,
            before=lambda step: model[-1 - step // 8].requires_grad_(True),
            each_epoch=lambda _: (kept if is_named else random.unsearched).append(torch.ones(MIB // 4)),
        )
    leak = found(run, "leak")
    assert leak.holder == ("kept" if is_named else None)
    assert re.search(r"1.0 MiB (tensor )?an epoch", leak.message)


def test_a_leak_with_no_name_beside_growing_batches(unseen):
    def keep(model, loss, step):
        random.unsearched.append(torch.ones(WIDTH, WIDTH))

    leak = found(train(keep, 40, rows=lambda step: 1024 * (1 + step // 10)), "leak")
    assert leak.step == 0


def run_out(failing, keep=lambda model: None, *, is_caught=False):
    """Steps with batches that grow a little. A failing one holds 32 MiB as it asks for far too much."""
    model = Net()

    def work(step):
        rows = torch.ones(8 * MIB if step in failing else step)
        torch.empty(2**50 if step in failing else 0)
        model(torch.ones(WIDTH, WIDTH)).backward()
        model.last = rows
        keep(model)

    tracker = MemoryTracker(model)
    try:
        with tracker:
            for step in range(64):
                try:
                    with tracker.step():
                        work(step)
                except RuntimeError:
                    if not is_caught:
                        raise
    except RuntimeError:
        pass
    return tracker.results


@pytest.mark.parametrize(
    ("failing", "is_caught"), [([60], False), (range(4, 64, 8), True), (range(50, 64), True)]
)
def test_steps_that_run_out_are_no_growth(failing, is_caught, monkeypatch):
    monkeypatch.setattr(alarm, "host_room", lambda: MIB)
    kinds = set(run_out(failing, is_caught=is_caught).findings().query("severity != 'info'")["kind"])
    assert {"oom", "oom_caught"} >= kinds > set()


def test_a_leak_has_no_forecast_once_memory_has_run_out(room):
    with pytest.warns(MemcallbacksWarning, match="leaking"):
        leak = found(run_out([40], lambda model: model.outputs.append(model.hidden)), "leak")
    assert leak.size_bytes == 40 * HIDDEN_BYTES
    assert "full" not in leak.message


def test_the_forecast_counts_the_ranks_on_this_host(room, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(alarm, "rank_count", lambda: 8)
    leak = leak_in(train, lambda model, loss, step: model.outputs.append(model.hidden), 12)
    assert "about 4,800 steps, or in about 1,200 steps if all 4 ranks on this host grow" in leak.message
