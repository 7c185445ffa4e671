"""Train a small Llama under Hugging Face's Trainer, and see that joining the logits needs the most memory."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from memcallbacks.transformers import MemoryTrackerCallback


def accuracy(prediction):
    guesses = prediction.predictions.argmax(-1)
    return {"accuracy": (guesses[:, :-1] == prediction.label_ids[:, 1:]).mean()}


if __name__ == "__main__":
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2048, (96, 64))]
    args = TrainingArguments(
        "llama",
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        eval_strategy="epoch",
        logging_steps=2,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    memory = MemoryTrackerCallback()
    trainer = Trainer(
        LlamaForCausalLM(config),
        args,
        train_dataset=texts[:32],
        eval_dataset=texts[32:],
        compute_metrics=accuracy,
        callbacks=[memory],
    )
    trainer.train()

    # With `compute_metrics`, the Trainer keeps every batch's logits, and copies them all to add the next.
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
    trainer.compute_metrics = lambda prediction: {}
    trainer.evaluate()
    with_logits, with_tokens = memory.results.epochs().query("stage == 'val'")["peak_bytes"] / 2**20
    print(f"\nEvaluation peaks at {with_logits:.1f} MiB, or {with_tokens:.1f} MiB with only the tokens kept.")
