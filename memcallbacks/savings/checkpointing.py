"""Checkpointing of the blocks that a model repeats."""

from collections.abc import Iterator
from functools import partial

from memcallbacks.savings.change import Change, for_framework, model_name
from memcallbacks.savings.step import MODEL_STATE, Block, Life, Op, Step
from memcallbacks.store.notes.setup import SWITCHED

_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_COST = "The forward pass of these blocks runs twice, which makes a step up to a third slower."
_MOST_SEGMENTS = 8

Units = list[list[str]]  # the modules of each are recomputed together


def checkpointing(step: Step) -> Change | None:
    setup = step.setup
    if not (step.trains and step.has_flow) or any(op.phase == "recompute" for op in step.ops):
        return None
    if setup.checkpointed is not None and not (step.is_whole or setup.is_evaluating):
        return None  # it may not have come to recompute
    if not (ways := dict(_of_blocks(step)) or dict(_of_segments(step))):
        return None
    how, evidence = min(ways, key=lambda each: step.peak(_edit(step, ways[each]))), None
    has_batch_norm = any("batch_norm" in op.name for _, ops in step.calls_of(ways[how]) for op in ops)
    cost = _COST + (" Batch norm updates its running statistics twice." if has_batch_norm else "")
    edit = partial(_edit, units=ways[how])
    if setup.checkpointed is not None:
        where = f" in `{setup.checkpointed}`" if setup.checkpointed else ""
        evidence = f"Checkpointing is switched on{where}, and yet nothing is recomputed"
        evidence += ": the model is in `eval()` mode." if setup.is_evaluating else "."
    if setup.is_evaluating:
        how = f"{model_name(step)}.train()" if evidence else f"{how}; {model_name(step)}.train()"
        cost += " Training mode also turns dropout on."
    return Change("checkpointing", edit, has_batch_norm or setup.is_evaluating, cost, how, evidence)


def is_member(step: Step, family: str) -> str:
    """The user's code for whether a module `m` is one of a family of `Setup.repeats`."""
    if family.endswith("."):
        return f"m in list({model_name(step)}.get_submodule({family[:-1]!r}).children())"
    return f"type(m).__name__ == {family!r}"


def _of_blocks(step: Step) -> Iterator[tuple[str, Units]]:
    """For each kind of block that is repeated, the line that checkpoints it."""
    repeats, model, switch = step.setup.repeats, model_name(step), step.setup.switch
    if SWITCHED in repeats:
        how = for_framework(
            step, f"{model}.{switch}_enable()", transformers=f"TrainingArguments({switch}=True)"
        )
        yield how, [[name] for name in repeats[SWITCHED]]
        return
    apply = "apply_activation_checkpointing"
    for family, names in repeats.items():
        call = f"{apply}({model}, check_fn=lambda m: {is_member(step, family)})"
        yield f"from {_WRAPPER} import {apply}; {call}", [[name] for name in names]


def _of_segments(step: Step) -> Iterator[tuple[str, Units]]:
    """The ways to cut a chain of plain layers, as `checkpoint_sequential` does. Its last segment is kept."""
    chain, model = step.setup.chain, model_name(step)
    for count in range(2, min(len(chain) // 2, _MOST_SEGMENTS) + 1):
        size, parent = len(chain) // count, chain[0].rpartition(".")[0]
        units = [chain[start : start + size] for start in range(0, size * (count - 1), size)]
        if not any(ops[0].name.endswith("_") for _, ops in step.calls_of(units)):  # it would change its input
            layers = f"{model}.get_submodule({parent!r})" if parent else model
            yield (
                f"torch.utils.checkpoint.checkpoint_sequential({layers}, {count}, x, use_reentrant=False)",
                units,
            )


def _edit(step: Step, units: Units) -> Iterator[Life]:
    ends = {block: block.freed for block in step.blocks}
    for _, ops in step.calls_of(units) if step.trains else ():
        again = min((op.backward[0].start for op in ops if op.backward), default=None)
        if again is None and step.is_whole:
            continue  # nothing trains in it or before it
        done = max((op.backward[-1].end for op in ops if op.backward), default=step.end)
        start, end = ops[0].start, ops[-1].end
        for block in (block for op in ops for block in op.makes if block.category not in MODEL_STATE):
            is_kept = block.freed > end
            if is_kept and (_leaves(block, ops) or block.category == "workspace"):
                continue
            if is_kept:  # autocast keeps the cast of a trained weight until it is left
                is_cached = step.weight_copies.get(block) in step.trained
                ends[block] = min(step.forward_end if is_cached else block.last_use, block.freed)
            if again:  # the same once more, squeezed in before the first of its nodes
                born, freed = (again + 0.4 * (at - start) / (end - start) for at in (block.born, block.freed))
                yield Life(block.size, born, max(min(block.freed, done), born) if is_kept else freed)
        for block in (block for op in ops for block in op.reads):
            if block.phase == "forward" and block.born < start:  # an input, which is kept for that
                ends[block] = max(ends[block], done)
    yield from (block.freed_at(end) for block, end in ends.items() if end != block.freed)


def _leaves(block: Block, call: list[Op]) -> bool:
    """Whether a block is an output of the call that made it."""
    return any(op.phase == "forward" and op.index > call[-1].index for op in block.readers)
