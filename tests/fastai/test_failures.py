"""Cancellations, exceptions, and faults of our own."""

import math

import pytest
import torch
from fastai.callback import core

from memcallbacks import MemcallbacksWarning
from memcallbacks.fastai import MemoryTrackerCallback, PeakMemMetric
from memcallbacks.fastai.table import Table
from tests.fastai.learners import AN_EPOCH, At, assert_nothing_is_left, learner, raising, stages, table
from tests.support import MIB

T, V = ["train"], ["val"]


@pytest.mark.parametrize(
    ("cancel", "event", "nth", "order", "expected"),
    [
        ("Batch", "before_batch", 2, 0, AN_EPOCH * 2),
        ("Backward", "before_backward", 2, 0, AN_EPOCH * 2),
        ("Step", "before_step", 2, 0, AN_EPOCH * 2),
        ("Train", "after_batch", 2, 0, T * 2 + V * 2 + AN_EPOCH),
        ("Valid", "before_validate", 1, 0, T * 3 + AN_EPOCH),
        ("Valid", "after_pred", 4, 99, T * 3 + V + AN_EPOCH),
        ("Epoch", "after_loss", 2, 0, T * 2 + AN_EPOCH),
        ("Epoch", "after_train", 1, 99, T * 3 + AN_EPOCH),
        ("Fit", "after_pred", 7, 0, AN_EPOCH + T * 2),
        ("Fit", "after_epoch", 1, 99, AN_EPOCH),
    ],
)
def test_cancellations(cancel, event, nth, order, expected):
    memory = MemoryTrackerCallback(verbose=False)
    error = getattr(core, f"Cancel{cancel}Exception")
    rows = []
    for cbs in ([], [memory]):
        learn = learner(*cbs, At(event, raising(error()), nth, order))
        learn.fit(2)
        rows.append(learn.recorder.values)

    assert stages(memory) == expected
    assert memory.results.status == {0: "finished"}
    peaks = memory.results.epochs().groupby("epoch")["peak_bytes"].max()
    for plain, ours, named, peak in zip(*rows, table(learn), peaks, strict=False):
        assert ours[: len(plain)] == plain
        assert named["peak_mib"] == peak / MIB
    assert len(rows[0]) == len(rows[1])
    assert_nothing_is_left(learn)


def test_a_skipped_epoch_has_no_figures():
    learn = learner(PeakMemMetric(), At("before_epoch", raising(core.CancelEpochException()), nth=3))
    learn.fit(4, start_epoch=1)
    assert [math.isnan(row["peak_mib"]) for row in table(learn)] == [True, False, True, False]
    assert set(learn.memory_tracker.results.steps()["epoch"]) == {1, 3}


@pytest.mark.parametrize(
    ("error", "event", "order", "steps", "status"),
    [
        (RuntimeError("in a batch"), "after_pred", 0, 1, "failed"),
        (KeyboardInterrupt(), "before_backward", 0, 1, "interrupted"),
        (RuntimeError("between stages"), "before_validate", -99, 3, "failed"),
        (KeyboardInterrupt(), "after_epoch", 99, 5, "interrupted"),
        (core.CancelEpochException(), "after_epoch", 99, 5, "failed"),  # too late: fastai lets it out
        (RuntimeError("before us"), "after_fit", -99, 5, "failed"),
        (RuntimeError("after us"), "after_fit", 99, 5, "failed"),
        (RuntimeError("in the set-up"), "before_fit", 99, 0, None),
    ],
)
def test_an_exception_keeps_the_run_and_the_next_fit_works(error, event, order, steps, status):
    memory = MemoryTrackerCallback(verbose=False)
    learn = learner(memory, At(event, raising(error), order=order))
    with pytest.raises(type(error)) as caught:
        learn.fit(1)
    assert caught.value is error
    if steps:
        assert memory.results.status == {0: status}
        assert_nothing_is_left(learn)

    learn.fit(1)
    assert stages(memory) == AN_EPOCH[:steps] + AN_EPOCH
    assert memory.results.status == {0: "finished"}
    assert table(learn)[0]["peak_mib"] > 0
    assert_nothing_is_left(learn)


@pytest.mark.parametrize("call", [lambda learn: learn.fit(1), lambda learn: learn.validate()])
def test_an_exception_in_the_loader(call):
    learn = learner(PeakMemMetric())
    learn.dls.valid.after_iter = raising(OSError("unreadable"))
    with pytest.raises(OSError, match="unreadable"):
        call(learn)
    assert learn.memory_tracker.results.status == {0: "failed"}
    assert stages(learn.memory_tracker)[-2:] == V * 2
    assert_nothing_is_left(learn)


def test_a_callback_moves_on_to_a_new_learner_after_a_failed_set_up():
    memory = PeakMemMetric()
    first = learner(memory, At("before_fit", raising(RuntimeError("in the set-up")), order=99))
    with pytest.raises(RuntimeError):
        first.fit(1)
    learner(memory).fit(1)
    assert stages(memory) == AN_EPOCH
    assert_nothing_is_left(first)


def test_an_exception_in_backward():
    learn = learner(MemoryTrackerCallback())
    learn.model[0].weight.register_hook(raising(RuntimeError("in a hook")))
    with pytest.raises(RuntimeError, match="in a hook"):
        learn.fit(1)
    assert "backward" in set(learn.memory_tracker.results.ops()["phase"])
    assert_nothing_is_left(learn)


def test_running_out_of_memory_is_explained():
    learn = learner(MemoryTrackerCallback())
    learn.model[2].register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate"):
        learn.fit(1)
    oom = learn.memory_tracker.results.oom
    assert (oom.step, oom.stage, oom.module, oom.requested_bytes) == (0, "train", "2", 2**60)
    assert_nothing_is_left(learn)


def test_a_fault_of_ours_warns_once_and_training_goes_on(monkeypatch):
    monkeypatch.setattr(Table, "values", raising(ZeroDivisionError("ours")))
    plain, learn = learner(), learner(PeakMemMetric())
    with pytest.warns(MemcallbacksWarning, match="ours") as caught:
        for each in (plain, learn):
            torch.manual_seed(1)
            each.fit(2)
    assert [warning.category for warning in caught].count(MemcallbacksWarning) == 1
    assert torch.equal(plain.model[0].weight, learn.model[0].weight)
