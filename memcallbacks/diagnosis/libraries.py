"""Advice on memory that a library's variable holds, which the user cannot simply clear."""

from memcallbacks.store.notes.holding import LRU_CACHE

_TRAINERS = {
    "all_preds": "The Trainer gathers every batch's logits for `compute_metrics`. Pass it "
    "`preprocess_logits_for_metrics`, to keep only what the metrics need, such as the argmax. "
    "`eval_accumulation_steps` moves them from a GPU to the host.",
    "all_inputs": 'The Trainer gathers the inputs for `compute_metrics`. Take "inputs" out of '
    "`include_for_metrics`, or set `eval_accumulation_steps` to move them from a GPU to the host.",
    "all_labels": "The Trainer gathers the labels for `compute_metrics`. Set `batch_eval_metrics`, or "
    "`eval_accumulation_steps` to move them from a GPU to the host.",
}


def library_advice(holder: str, scope: str) -> str | None:
    """None for a variable of the user's own."""
    if scope == LRU_CACHE:
        return f"Give the cache a small `maxsize`, remove it, or call `{holder}.cache_clear()` at times."
    package = scope.partition("() in ")[2]
    if package == "transformers" and (advice := _TRAINERS.get(holder.partition(".")[0])):
        return advice
    if scope.startswith("a global of ") and not scope.endswith(".py"):
        package = scope.removeprefix("a global of ").partition(".")[0]
    return f"It belongs to {package}. Look there for an option that bounds or clears it." if package else None
