"""Small Trainers, and checks that several files share."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from memcallbacks.tracking.tracker import Tracker

VOCABULARY, LENGTH, BATCH = 512, 8, 2
TOO_MUCH = 2**50


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, attention_dropout=0.1, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def texts(batches, length=LENGTH):
    ids = torch.randint(VOCABULARY, (batches * BATCH, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids.tolist()]


def arguments(kind=TrainingArguments, **options):
    usual = {
        "output_dir": "out",
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "optim": "adamw_torch",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(**usual | options)


def trainer(*callbacks, kind=Trainer, model=None, given=None, **options):
    """Four batches for training, and two longer ones for evaluation. `given` are the Trainer's keywords."""
    given = {"train_dataset": texts(4), "eval_dataset": texts(2, 2 * LENGTH), **(given or {})}
    model = None if "model_init" in given else model or llama()
    return kind(model, arguments(**options), callbacks=list(callbacks), **given)


class At(TrainerCallback):
    """Calls `action()` on the nth time that an event fires."""

    def __init__(self, event, action, nth=1):
        self.action, self.countdown = action, nth
        setattr(self, event, self.count)

    def count(self, *_, **__):
        self.countdown -= 1
        if self.countdown == 0:
            self.action()


def run_out(*_, **__):
    torch.empty(TOO_MUCH, dtype=torch.uint8)


def columns(memory, *names):
    return list(memory.results.steps()[list(names)].itertuples(index=False, name=None))


def stages(memory):
    return list(memory.results.steps()["stage"])


def assert_nothing_is_left(trainer):
    assert not Tracker.running
    assert not {"training_step", "prediction_step"} & set(vars(trainer))
