"""What is a step, and what it holds."""

import pytest
import torch
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
)

from memcallbacks.transformers import MemoryTrackerCallback
from tests.jobs import nbytes
from tests.support import MIB
from tests.transformers.trainers import (
    BATCH,
    LENGTH,
    VOCABULARY,
    At,
    arguments,
    assert_nothing_is_left,
    columns,
    llama,
    stages,
    texts,
    trainer,
)


def sizes(run, at, step):
    return run.breakdown(at, step=step).set_index("category")["size_bytes"]


def test_evaluation_and_prediction_are_fits_of_their_own(capsys):
    memory, hf = MemoryTrackerCallback(), trainer()
    hf.add_callback(memory)
    hf.evaluate({"a": texts(1), "b": texts(2)})
    hf.predict(texts(1))
    expected = [(0, "val", 0), (0, "val", 0), (0, "val", 1), (1, "predict", 0)]
    assert columns(memory, "fit", "stage", "batch_idx") == expected
    assert "Peak:" not in capsys.readouterr().out
    assert_nothing_is_left(hf)


def test_joining_logits_is_a_part_of_the_step():
    memory = MemoryTrackerCallback()
    hf = trainer(memory)
    hf.predict(texts(8))
    steps, logits = memory.results.steps(), BATCH * LENGTH * VOCABULARY * 4
    # Seven batches that were joined before, the last one, and all eight joined anew.
    assert (steps["peak_bytes"].iloc[-1] - nbytes(hf.model.parameters())) // logits == 7 + 1 + 8
    assert steps["peak_op"].iloc[-1] == "aten::cat"


def test_an_evaluations_predictions_stay_out_of_the_training_epoch():
    memory, given = MemoryTrackerCallback(), {"eval_dataset": texts(32), "compute_metrics": lambda _: {}}
    hf = trainer(memory, given=given, eval_strategy="steps", eval_steps=2)
    hf.train()
    epochs, predictions = memory.results.epochs(), 32 * BATCH * LENGTH * VOCABULARY * 4
    assert list(epochs["peak_bytes"] > predictions) == list(epochs["stage"] == "val")
    logged = [entry["memory/val/epoch_peak_mib"] for entry in hf.state.log_history if "eval_loss" in entry]
    assert (len(logged), max(logged)) == (2, epochs["peak_bytes"].max() / MIB)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_saving_counts_towards_the_peak(strategy):
    class Gathers(Trainer):
        def save_model(self, *args, **kwargs):
            torch.ones(64 * MIB, dtype=torch.uint8)
            super().save_model(*args, **kwargs)

    memory = MemoryTrackerCallback()
    hf = trainer(memory, kind=Gathers, save_strategy=strategy, save_steps=4, logging_strategy="epoch")
    hf.train()
    run = memory.results
    assert run.steps()["peak_bytes"].max() < 64 * MIB < run.epochs()["peak_bytes"][0] == run.peak().peak_bytes
    assert hf.state.log_history[0]["memory/train/epoch_peak_mib"] == run.peak().peak_bytes / MIB


def test_lora_with_gradient_checkpointing():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=4))
    memory, options = MemoryTrackerCallback(), {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    trainer(
        memory, model=model, gradient_accumulation_steps=2, gradient_checkpointing=True, **options
    ).train()
    run = memory.results
    assert sizes(run, "end", 0)["gradient"] == 2 * 2 * 16 * 4 * 4  # A and B, of q_proj and v_proj
    recomputed = run.ops(step=0).query("phase == 'recompute'")["module"]
    assert "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default" in set(recomputed)


def test_trls_trainer():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, unk_token="pad"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    data = datasets.Dataset.from_list([{"input_ids": each["input_ids"]} for each in texts(2)])
    args = arguments(trl.SFTConfig, bf16=False, logging_steps=1, eval_strategy="epoch")
    memory = MemoryTrackerCallback()
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}
    hf = trl.SFTTrainer(llama(), args, callbacks=[memory], **given)
    hf.train()
    assert columns(memory, "stage", "batch_shape") == [
        (stage, (BATCH, LENGTH)) for stage in ("train", "train", "val", "val")
    ]
    assert {"loss", "memory/train/peak_mib"} <= set(hf.state.log_history[0])
    # Its `log` adds metrics of its own to what `evaluate` returns.
    returned = hf.evaluate()
    hf.remove_callback(memory)
    assert set(returned) == set(hf.evaluate())


def test_generation_is_one_step_a_batch():
    widths = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 16}
    config = T5Config(**widths, num_layers=1, num_heads=2, decoder_start_token_id=0)
    memory, args = MemoryTrackerCallback(), arguments(Seq2SeqTrainingArguments, predict_with_generate=True)
    hf = Seq2SeqTrainer(T5ForConditionalGeneration(config), args, callbacks=[memory])
    hf.predict(texts(2), max_new_tokens=3, min_new_tokens=3)
    assert stages(memory) == ["predict"] * 2
    heads = memory.results.ops(step=0).query("module == 'lm_head' and op == 'aten::linear'")
    assert len(heads) == 3 + 1  # for each new token, and for the loss


def test_a_subclasss_own_work_is_inside_its_steps():
    class Own(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.prediction_step(model, inputs=inputs, prediction_loss_only=True)
            return super().training_step(model, inputs, num_items_in_batch)

        def prediction_step(self, model, inputs, *_, **__):
            return torch.ones(4 * MIB).sum(), None, None

        def evaluate(self, **_):  # as in the examples for question answering
            self.log(self.evaluation_loop(self.get_eval_dataloader(), description="Evaluation").metrics)

    memory = MemoryTrackerCallback()
    hf = trainer(memory, kind=Own)
    hf.train()
    hf.evaluate()
    assert stages(memory) == ["train"] * 4 + ["val"] * 2
    steps = memory.results.steps()
    assert (steps["peak_bytes"] - steps["start_bytes"] >= 16 * MIB).all()
    assert hf.state.log_history[-1]["memory/val/peak_mib"] > 16


def test_another_callback_may_evaluate_in_a_step():
    memory = MemoryTrackerCallback()
    hf = trainer(At("on_step_end", lambda: hf.predict(texts(1)), nth=2), memory, eval_on_start=True)
    hf.train()
    assert stages(memory) == ["val", "val", "train", "train", "predict", "train", "train"]
    assert list(memory.results.epochs().query("stage == 'train'")["step_count"]) == [4]


# These come last, as `engine` lasts until the end of the module.


def test_a_step_is_a_micro_batch(engine):
    memory = MemoryTrackerCallback(trace="all")
    hf = trainer(memory, gradient_accumulation_steps=2, num_train_epochs=2, eval_strategy="epoch")
    hf.train()
    expected = []
    for epoch in range(2):
        expected += [("train", epoch, i, 2 * epoch + i // 2, (BATCH, LENGTH)) for i in range(4)]
        expected += [("val", epoch, i, 2 * epoch + 2, (BATCH, 2 * LENGTH)) for i in range(2)]
    assert columns(memory, "stage", "epoch", "batch_idx", "global_step", "batch_shape") == expected
    run, weights = memory.results, nbytes(hf.model.parameters())
    assert ["optimizer" in set(run.ops(step=step)["phase"]) for step in range(4)] == [False, True] * 2
    assert sizes(run, "end", 0)["gradient"] == weights
    counters = 4 * len(list(hf.model.parameters()))
    assert sizes(run, "end", 1)["optimizer"] == 2 * weights + counters
    assert list(run.epochs()["step_count"]) == [4, 2, 4, 2]
    assert (run.path.parts[-2:], run.status) == (("out", "memory"), {0: "finished"})
    assert_nothing_is_left(hf)


def test_training_is_the_same_bit_for_bit(engine):
    def train(*callbacks):
        hf = trainer(*callbacks, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=1)
        hf.train()
        return [*hf.model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, train(), train(MemoryTrackerCallback)))
