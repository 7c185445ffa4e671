"""Large intermediates that another kernel never makes: attention's scores, and a loss's logits."""

import math
import re
from collections.abc import Iterator

from memcallbacks.savings.change import Change
from memcallbacks.savings.step import MODEL_STATE, Block, Life, Op, Step
from memcallbacks.store.notes.setup import SWITCHED

_PRODUCT = re.compile(r"aten::(matmul|einsum|bmm|baddbmm)$")
_PROJECTION = re.compile(r"aten::(linear|matmul|mm|addmm)$")
_LOSSES = ("aten::cross_entropy_loss", "aten::log_softmax")
_NEAR = 96  # ops from a product to its softmax, or from there to the next product
_CHUNKS = 8
_ALIKE = 0.9  # shifted logits lack a position


def _is_alike(block: Block, other: Block) -> bool:
    """Whether it has about as many elements, in whichever type."""
    counts = [block.count] if block.count else [block.size / 2, block.size / 4]
    return any(_ALIKE * other.count <= count <= other.count / _ALIKE for count in counts)


def _from(step: Step, position: int, origin: re.Pattern[str]) -> list[Op]:
    """The ops up to this one from the op of that kind whose output it reads, if all between keep its size."""
    op: Op | None = step.forward[position]
    read = max(step.forward[position].reads, key=lambda block: block.count, default=None)
    near = step.forward[max(position - _NEAR, 0) : position + 1]
    while read and op in near and not origin.match(op.name):
        op = next((block.maker for block in op.reads if block.maker and _is_alike(block, read)), None)
    return near[near.index(op) :] if read and op in near else []


def _made_like(ops: list[Op], like: Block) -> list[Block]:
    made = (block for op in ops for each in (op, *op.backward) for block in each.makes)
    return [block for block in made if block.category not in MODEL_STATE and _is_alike(block, like)]


def _scores(step: Step) -> Iterator[tuple[Op, list[Block]]]:
    """Each softmax between two products, and the score matrices around it."""
    for position, op in enumerate(step.forward):
        if op.name != "aten::softmax" or not (before := _from(step, position, _PRODUCT)):
            continue
        scores, after = op.reads[0], step.forward[position + 1 : position + _NEAR]
        count = next((count for count, each in enumerate(after, 1) if _PRODUCT.match(each.name)), 0)
        ops, is_cut = before + after[:count], not step.is_whole and len(after) < _NEAR - 1
        has_weights = any(block.category == "parameter" for each in (ops[0], ops[-1]) for block in each.reads)
        # The CPU's kernel falls back to these very ops if it has to drop out.
        falls_back = step.device_type == "cpu" and any("dropout" in each.name and each.makes for each in ops)
        if (count or is_cut) and (scores.shape or [])[2:] and not has_weights and not falls_back:
            output = ops[-1].makes[-1:] if count else []
            yield op, [block for block in _made_like(ops, scores) if block not in output]


def fused_attention(step: Step) -> Change | None:
    softmax = next((op for op, _ in _scores(step)), None) if step.has_flow else None
    if softmax is None:
        return None
    how = "output = torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)"
    if SWITCHED in step.setup.repeats:
        how = 'model.set_attn_implementation("sdpa")'
    elif any(block.name == f"{softmax.module}.in_proj_weight" for block in step.of("parameter")):
        how = "attention(query, key, value, need_weights=False)"
    cost = "The attention's weights can no longer be looked at."
    return Change("fused_attention", _fuse, False, cost, how)


def _fuse(step: Step) -> Iterator[Life]:
    return (block.scaled(0) for _, blocks in _scores(step) for block in blocks)


def _heads(step: Step) -> Iterator[list[Op]]:
    """For each loss over classes that a linear head feeds, the ops from that head to the loss."""
    for position, op in enumerate(step.forward):
        if op.name in _LOSSES and (ops := _from(step, position, _PROJECTION)):
            if op.name == "aten::log_softmax":
                after = step.forward[position + 1 : position + _NEAR]
                ops = ops + [each for each in after if "nll_loss" in each.name][:1]
            has_weight = any(
                each.category == "parameter" or each in step.weight_copies for each in ops[0].reads
            )
            if has_weight and "_loss" in ops[-1].name:
                yield ops


def chunked_loss(step: Step) -> Change | None:
    if not (step.has_flow and step.trains) or len(list(_heads(step))) != 1:  # several may be its chunks
        return None
    loss = 'torch.nn.functional.cross_entropy(head(h).float(), y, reduction="sum")'
    chunks = f"zip(hidden.flatten(0, -2).chunk({_CHUNKS}), labels.flatten().chunk({_CHUNKS}))"
    call = f"torch.utils.checkpoint.checkpoint(lambda h, y: {loss}, h, y, use_reentrant=False)"
    how = f"loss = sum({call} for h, y in {chunks}) / (labels != -100).sum()"
    return Change("chunked_loss", _chunk, False, "The head runs twice, and the logits are not kept.", how)


def _chunk(step: Step) -> Iterator[Life]:
    for ops in _heads(step) if step.trains else ():
        head, logits = ops[0], max(ops[-1].reads, key=lambda block: block.count)
        done = step.node_end(head)
        blocks = [block for block in _made_like(ops, logits) if block not in step.weight_copies]
        for block in blocks:
            yield block.scaled(0)
            yield Life(block.size / _CHUNKS, block.born, min(block.freed, done))
        # A loop's variable may keep the last step's logits.
        left = (block for block in step.blocks if not block.born and block.freed < math.inf)
        yield from (
            block.scaled(0) for block in left if block.category == "other" and _is_alike(block, logits)
        )
        # Each chunk has a gradient of its own for the head, which is added to those before.
        for block in (block for op in head.backward for block in op.makes):
            if block.category == "gradient" or block in step.weight_copies:
                yield Life(block.size, ops[-1].end, done)
