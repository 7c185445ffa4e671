"""A smaller batch, with gradient accumulation."""

import math
from collections.abc import Iterator
from functools import partial

from memcallbacks.savings.change import Change, for_framework
from memcallbacks.savings.convolutions import unfolded_count, unfolding, unfolds_one_sample
from memcallbacks.savings.step import MODEL_STATE, Block, Life, Step
from memcallbacks.units import MIB


def smaller_batch(step: Step) -> Change | None:
    size = _batch_size(step)
    if size < 2:
        return None
    half = math.ceil(size / 2)
    edit = partial(_edit, stage=step.traced.stage, size=size, half=half)
    loader = f"DataLoader(dataset, batch_size={half})"
    if not step.trains:
        how = for_framework(
            step,
            f"{loader}  # for evaluation",
            fastai=f"learn.dls.valid.bs = {half}",
            transformers=f"TrainingArguments(per_device_eval_batch_size={half})",
        )
        return Change("smaller_batch", edit, False, "Evaluation is a little slower.", how)
    steps = 2 * (step.accumulation or 1)
    arguments = f"per_device_train_batch_size={half}, gradient_accumulation_steps={steps}"
    how = for_framework(
        step,
        f"{loader}  # halve each loss, and step the optimizer half as often",
        lightning=f"Trainer(accumulate_grad_batches={steps})  # with {loader}",
        fastai=f"learn.dls.train.bs = {half}; learn.add_cb(GradientAccumulation({2 * half}))",
        transformers=f"TrainingArguments({arguments})",
    )
    # Only in training mode does batch norm count its batches.
    has_batch_norm = any(each.readers and "num_batches" in (each.name or "") for each in step.of("buffer"))
    cost = "It takes twice as many passes, and a little more time."
    cost += " Batch norm sees half as many samples." if has_batch_norm else ""
    return Change("smaller_batch", edit, has_batch_norm or size % 2 == 1, cost, how)


def _batch_size(step: Step) -> int:
    """The first dimension of the batch; or else of the first layer's output, as its input may be a slice."""
    if step.batch_size is not None:
        return step.batch_size
    layers = (op for op in step.forward if {"parameter"} < {block.category for block in op.reads})
    outputs = (block for op in layers for block in op.makes if block.last_use > op.end)
    return next((block.shape[0] for block in outputs if block.shape and block.shape[1:]), 0)


def _edit(step: Step, stage: str | None, size: int, half: int) -> Iterator[Life]:
    if step.traced.stage != stage:
        return
    yield from (block.scaled(half / size) for block in step.blocks if _follows_batch(step, block, size))
    # The second pass finds the first one's gradients, and adds its own to them one by one.
    gradients = step.of("gradient")
    if new := [block for block in gradients if block.born]:
        yield from (Life(block.size, 0, block.maker.end if block.maker else block.born) for block in new)
        yield from (block.scaled(0) for block in gradients if not block.born and block.freed < new[-1].born)
    if half == 1 and step.device_type == "cpu":
        for op in step.forward:
            if (
                (count := unfolded_count(op))
                and unfolds_one_sample(op)
                and op.makes[0].dtype in ("float32", None)
            ):
                yield from unfolding(op, 4 * count / size)
                made = (block for each in (op, *op.backward) for block in each.makes)
                scratch = (block for block in made if block.category == "workspace")  # it was oneDNN's
                yield from (Life(-block.size / size, block.born, block.freed) for block in scratch)


def _follows_batch(step: Step, block: Block, size: int) -> bool:
    if block.category in (*MODEL_STATE, "communication") or block in step.weight_copies:
        return False
    if block.maker:  # cuBLAS's workspaces stay
        stays = block.category == "workspace" and block.freed == math.inf
        return not stays and (
            block.category == "input" or block.phase in ("forward", "backward", "recompute")
        )
    if block.category == "input":  # but not a dataset of which the batch is a slice
        return (block.shape or [0])[0] == size and block.size <= 8 * block.count + MIB
    return block.freed < math.inf  # what the last step left
