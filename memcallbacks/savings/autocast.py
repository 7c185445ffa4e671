"""Mixed precision: which blocks autocast would make 16-bit, and which casts it would add."""

import re
from collections import defaultdict
from collections.abc import Iterator

from memcallbacks.savings.change import Change, for_framework
from memcallbacks.savings.convolutions import unfolded_count, unfolding
from memcallbacks.savings.step import HALVES, MODEL_STATE, Block, Life, Op, Step


def _ops(names: str) -> re.Pattern[str]:
    return re.compile(f"aten::({'|'.join(names.split())})$")


# The ops that autocast runs in 16 bits, and in 32. Any other has the widest type of its inputs.
_LOWERED = _ops(
    "_?conv.* linear matmul einsum (add)?mm (badd|add)?bmm prelu scaled_dot_product_attention lstm gru"
)
_RECURRENT = ("aten::lstm", "aten::gru")
_LOSSES = ".*_loss(2d|_nd)? binary_cross_entropy.* kl_div cdist grid_sampler"
_WIDENED_ON_CPU = _ops(f"{_LOSSES} .*(max|avg)_pool3d max_unpool.d re(flection|plication)_pad.d fft_.*")
_WIDENED = _ops(
    f"{_LOSSES} (layer|group|rms)_norm (log_)?softmax upsample_.* exp log log1p pow square rsqrt reciprocal "
    "softplus cosine_similarity logsumexp (cum)?sum norm linalg_vector_norm"
)


def mixed_precision(step: Step) -> Change | None:
    lowered = (op for op in step.forward if _LOWERED.match(op.name))
    used = {block.dtype for op in lowered for block in (*op.reads, *op.makes)}
    if not step.has_flow or "float32" not in used or not used.isdisjoint(HALVES):
        return None
    if _is_emulated(step) and any(op.name == "aten::lstm" for op in step.forward):
        return None  # oneDNN would raise
    how = for_framework(
        step,
        f'with torch.autocast("{step.device_type}", torch.bfloat16):  # around the forward pass and the loss',
        lightning='Trainer(precision="bf16-mixed")',
        fastai="learn.to_bf16()",
        transformers="TrainingArguments(bf16=True)",
    )
    speed = "slower, as this device has no bfloat16" if step.setup.lacks_bfloat16 else "usually faster"
    return Change("mixed_precision", _edit, True, f"It is less precise, and {speed}.", how)


def _edit(step: Step) -> Iterator[Life]:
    widened = _WIDENED_ON_CPU if step.device_type == "cpu" else _WIDENED
    halves: set[Block] = set()
    cast_by: dict[Block, set[Op]] = defaultdict(set)
    for op in step.forward:
        inputs = [block for block in op.reads if _is_float(block) and block.count != 1]
        casts: list[Block] = []
        if is_half := bool(_LOWERED.match(op.name)):
            casts = [block for block in inputs if block not in halves]
        elif widened.match(op.name):
            casts = [block for block in inputs if block in halves]
        else:  # a norm takes 16-bit data with 32-bit weights
            data = [block for block in inputs if block.category not in MODEL_STATE or "norm" not in op.name]
            is_half = bool(data) and halves.issuperset(data)
        for block in casts:
            if _is_narrow_softmax(step, op, block):
                gradient = [each for node in op.backward for each in node.makes][-1]
                yield Life(block.size / 2, op.start, gradient.born)
                halves.add(gradient)
            elif block not in step.trained or not cast_by[block]:  # autocast caches those
                is_saved = op in _savers(step, block)
                end = step.node_end(op) if is_saved else step.forward_end if block in step.trained else op.end
                yield Life(block.size / 2 if is_half else block.size, op.start, end)
            cast_by[block].add(op)
        if is_half:
            made = (block for each in (op, *op.backward) for block in each.makes)
            halves.update(block for block in made if _is_float(block) and block.category not in MODEL_STATE)
            if _is_emulated(step):
                yield from unfolding(op, 2 * unfolded_count(op))
    yield from (block.scaled(0.5) for block in halves)
    # A block that was saved only by ops that now save its cast goes as soon as forward is done with it.
    for block, ops in cast_by.items():
        if block.phase == "forward" and (savers := _savers(step, block)) and savers <= ops:
            yield Life(
                -block.size / (2 if block in halves else 1), min(block.last_use, block.freed), block.freed
            )


def _is_narrow_softmax(step: Step, op: Op, logits: Block) -> bool:
    """Whether a GPU's cross entropy keeps a 16-bit softmax beside its cast. It does not after `.float()`."""
    is_upcast = any(reader.name == "aten::to" for reader in logits.readers)
    has_run = op.name == "aten::cross_entropy_loss" and any(each.makes for each in op.backward)
    return has_run and step.device_type != "cpu" and not is_upcast


def _is_emulated(step: Step) -> bool:
    return step.setup.lacks_bfloat16 and step.device_type == "cpu"


def _is_float(block: Block) -> bool:
    is_reserve = block.maker is not None and block.maker.name in _RECURRENT  # which is kept as bytes
    return block.dtype in ("float32", None) or is_reserve


def _savers(step: Step, block: Block) -> set[Op]:
    """The ops that keep a block for backward. Where that has not run, those that may are taken to."""
    if step.backward:
        return {op.forward for op in block.readers if op.forward}
    is_kept = step.trains and block.freed > step.forward_end
    return {op for op in block.readers if op.makes and is_kept}
