"""Hugging Face's Trainer on a GPU."""

import pytest
import torch

from tests.gpu.tracking import DEVICE
from tests.support import MIB

pytestmark = pytest.mark.gpu


@pytest.fixture
def hf(monkeypatch):
    """The module of small Trainers, which train on one GPU, and a callback."""
    transformers = pytest.importorskip("transformers")
    from accelerate.state import AcceleratorState

    from memcallbacks.transformers import MemoryTrackerCallback
    from tests.transformers import trainers

    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 1)  # or it would use DataParallel
    AcceleratorState._reset_state(reset_partial_state=True)
    yield trainers, MemoryTrackerCallback(devices=[DEVICE], verbose=False)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_each_step_has_torchs_peak(hf):
    trainers, memory = hf
    theirs, spy = [], trainers.TrainerCallback()
    spy.on_substep_end = spy.on_step_end = spy.on_prediction_step = lambda *_, **__: theirs.append(
        torch.cuda.max_memory_allocated(DEVICE)
    )
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "bf16": True}
    trainers.trainer(spy, memory, use_cpu=False, **options).train()
    assert trainers.stages(memory) == ["train"] * 4 + ["val"] * 2
    assert list(memory.results.steps()["peak_bytes"]) == theirs


def test_a_model_that_does_not_fit_is_reported(hf, leave_room):
    trainers, memory = hf
    model = trainers.llama()
    model.ballast = torch.nn.Parameter(torch.empty(16 * MIB))
    leave_room(32 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        trainers.trainer(memory, model=model, use_cpu=False)
    oom = memory.results.oom
    assert (oom.device, oom.requested_bytes, oom.step) == (DEVICE, 64 * MIB, None)


def test_logits_that_outgrow_the_card_are_reported(hf, leave_room):
    trainers, memory = hf
    trainer = trainers.trainer(memory, use_cpu=False, per_device_eval_batch_size=16)
    leave_room(128 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.predict(trainers.texts(8 * 40, 128))  # 4 MiB of logits a batch
    assert (memory.results.oom.stage, memory.results.oom.op) == ("predict", "aten::cat")
