"""A Trainer tells its callbacks of no exception."""

import pytest
import torch
from transformers import Trainer

from memcallbacks import MemcallbacksWarning
from memcallbacks.tracking.tracker import Tracker
from memcallbacks.transformers import MemoryTrackerCallback
from memcallbacks.transformers.loggers import Loggers
from tests.transformers.trainers import (
    TOO_MUCH,
    At,
    assert_nothing_is_left,
    columns,
    llama,
    run_out,
    stages,
    trainer,
)


def assert_reported(memory, capsys, **expected):
    oom = memory.results.oom
    assert {name: getattr(oom, name) for name in expected} == expected
    assert (oom.requested_bytes, memory.results.status) == (TOO_MUCH, {0: "failed"})
    assert capsys.readouterr().err.count("memcallbacks:\n") == 1
    assert not Tracker.running


def test_running_out_in_a_step(capsys):
    memory = MemoryTrackerCallback()
    hf = trainer(memory)
    hf.model.lm_head.register_forward_hook(lambda *_: run_out() if hf.state.global_step == 2 else None)
    with pytest.raises(RuntimeError, match="can't allocate"):
        hf.train()
    assert_reported(memory, capsys, step=2, stage="train", phase="forward", module="lm_head")
    assert_nothing_is_left(hf)


def test_running_out_in_the_optimizer(capsys):
    class Greedy(torch.optim.SGD):
        def step(self, closure=None):
            run_out()

    memory, model = MemoryTrackerCallback(), llama()
    given = {"optimizers": (Greedy(model.parameters()), None)}
    with pytest.raises(RuntimeError, match="can't allocate"):
        trainer(memory, model=model, given=given, gradient_accumulation_steps=2).train()
    assert_reported(memory, capsys, step=1, phase="optimizer")


@pytest.mark.parametrize("in_training", [False, True])
def test_running_out_as_logits_are_joined(capsys, in_training):
    def widen(logits, labels):  # a view takes no memory until it is joined to the next
        return torch.zeros(1, dtype=torch.uint8).expand(2, TOO_MUCH // 4)

    memory = MemoryTrackerCallback()
    given = {"compute_metrics": lambda _: {}, "preprocess_logits_for_metrics": widen}
    hf = trainer(memory, given=given, eval_strategy="epoch")
    hf.accelerator.gather_for_metrics = hf.gather_function = lambda tensor, **_: tensor
    with pytest.raises(RuntimeError, match="can't allocate"):
        hf.train() if in_training else hf.evaluate()
    assert_reported(memory, capsys, step=5 if in_training else 1, stage="val", op="aten::cat")


def test_an_error_that_is_raised_anew_is_reported_once(capsys):
    class Explains(Trainer):
        def _evaluate(self, *args, **kwargs):
            try:
                self.evaluate()
            except RuntimeError as error:
                raise ValueError("Use a smaller batch.") from error

    memory = MemoryTrackerCallback()
    with pytest.raises(ValueError, match="smaller"):
        trainer(At("on_prediction_step", run_out), memory, kind=Explains, eval_strategy="epoch").train()
    assert_reported(memory, capsys, stage="val")


@pytest.mark.parametrize("where", ["_move_model_to_device", "get_train_dataloader"])
def test_running_out_before_training(capsys, where):
    memory = MemoryTrackerCallback()
    with pytest.raises(RuntimeError, match="can't allocate"):
        trainer(memory, kind=type("Fails", (Trainer,), {where: run_out})).train()
    assert_reported(memory, capsys, step=None)


def test_auto_find_batch_size_tries_again_in_one_fit(capsys):
    memory = MemoryTrackerCallback()
    hf = trainer(memory, auto_find_batch_size=True, max_steps=2)
    hf.model.lm_head.register_forward_hook(lambda _, inputs, out: run_out() if len(out) > 1 else None)
    hf.train()
    assert columns(memory, "fit", "batch_idx", "batch_shape") == [
        (0, 0, (2, 8)),
        (0, 0, (1, 8)),
        (0, 1, (1, 8)),
    ]
    assert memory.results.status == {0: "finished"}
    assert capsys.readouterr().err.count("Out of memory on cpu in step 0") == 1
    assert_nothing_is_left(hf)


def test_ctrl_c_keeps_the_run_and_the_next_fit_adds_to_it():
    def interrupt():
        raise KeyboardInterrupt

    memory = MemoryTrackerCallback()
    hf = trainer(At("on_pre_optimizer_step", interrupt, nth=2), memory)
    with pytest.raises(KeyboardInterrupt):
        hf.train()
    assert memory.results.status == {0: "interrupted"}
    assert_nothing_is_left(hf)
    hf.train()
    assert columns(memory, "fit") == [(0,)] * 2 + [(1,)] * 4


def test_the_tracker_may_end_the_script(monkeypatch):
    def end_step(tracker):
        original(tracker)
        if len(tracker.results.steps()) == 2 and Tracker.running:
            tracker.stop()
            raise SystemExit(0)

    original, memory = Tracker.end_step, MemoryTrackerCallback()
    monkeypatch.setattr(Tracker, "end_step", end_step)
    hf = trainer(memory, gradient_accumulation_steps=2)
    with pytest.raises(SystemExit):
        hf.train()
    assert (stages(memory), memory.results.status) == (["train"] * 2, {0: "finished"})
    assert_nothing_is_left(hf)


def test_a_fault_of_ours_warns_once_and_training_goes_on(monkeypatch):
    monkeypatch.setattr(Loggers, "take", lambda *_: 1 / 0)
    hf = trainer(MemoryTrackerCallback, logging_steps=1)
    with pytest.warns(MemcallbacksWarning, match="ZeroDivisionError") as caught:
        hf.train()
    assert [each.category for each in caught].count(MemcallbacksWarning) == 1
    assert len(hf.state.log_history) == 4 + 1


def test_a_loop_that_cannot_be_followed_says_so():
    class OwnLoop(Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    with pytest.warns(MemcallbacksWarning, match="loop of its own"):
        trainer(MemoryTrackerCallback, kind=OwnLoop).train()
