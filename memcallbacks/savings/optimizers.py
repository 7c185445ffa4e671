"""Changes to the optimizer: its temporaries, its state, and when it lets go of the gradients."""

from collections.abc import Iterator

from memcallbacks.savings.change import NO_COST, Change, for_framework
from memcallbacks.savings.step import HALVES, Block, Life, Step, together
from memcallbacks.units import format_bytes

_FUSIBLE = ("Adam", "AdamW", "SGD")
_QUANTIZED_BYTES = 1 + 4 / 256  # an element's, as bitsandbytes keeps a scale for each 256
_LEAST_QUANTIZED = 4096  # elements. It keeps the state of smaller tensors in 32 bits


def temporaries(step: Step) -> list[Block]:
    made = (block for block in step.blocks if block.phase == "optimizer")
    return [block for block in made if block.category in ("temporary", "workspace")]


def _at_once(step: Step) -> list[Block]:
    return [block for block in temporaries(step) if block.maker and "_foreach_" in block.maker.name]


def _constructor(step: Step, name: str, option: str, optim: str) -> str:
    """The line that makes an optimizer. `optim` is Hugging Face's name for it, if it is an AdamW."""
    plain = f"{name}(model.parameters(), lr{option})"
    return for_framework(
        step,
        plain,
        lightning=f"{name}(self.parameters(), lr{option})",
        fastai=f"learn.opt_func = partial(OptimWrapper, opt={name}{option})",
        transformers=f'TrainingArguments(optim="{optim}")' if step.setup.optimizer == "AdamW" else plain,
    )


def fused_optimizer(step: Step) -> Change | None:
    name, at_once = step.setup.optimizer, _at_once(step)
    size = format_bytes(together(at_once))
    evidence = (
        f"The optimizer updates all parameters at once, with {size} of temporaries." if at_once else None
    )
    source = at_once[0].maker.source if at_once and at_once[0].maker else None
    if name in _FUSIBLE and not step.setup.is_fused and temporaries(step):
        how = _constructor(step, f"torch.optim.{name}", ", fused=True", "adamw_torch_fused")
        return Change("fused_optimizer", _fuse, False, NO_COST, how, evidence, source)
    if at_once and not step.setup.is_fused:
        how = _constructor(step, f"torch.optim.{name}" if name else "Optimizer", ", foreach=False", "")
        return Change("looped_optimizer", _loop, False, "It is slower on a GPU.", how, evidence, source)
    return None


def _fuse(step: Step) -> Iterator[Life]:
    return (block.scaled(0) for block in temporaries(step))


def _loop(step: Step) -> Iterator[Life]:
    """One parameter at a time, the optimizer still holds two temporaries of that parameter's size."""
    if blocks := _at_once(step):
        yield from (block.scaled(0) for block in blocks)
        yield Life(2 * max(block.size for block in blocks), blocks[0].born, blocks[-1].freed)


def quantized_optimizer(step: Step) -> Change | None:
    setup = step.setup
    if setup.optimizer not in ("Adam", "AdamW") or setup.state_copies != 2 or setup.is_sharded:
        return None
    how = _constructor(step, f"bitsandbytes.optim.{setup.optimizer}8bit", "", "adamw_bnb_8bit")
    cost = "It needs bitsandbytes, and rounds the optimizer's state."
    return Change("8bit_optimizer", _quantize, True, cost, how)


def _quantize(step: Step) -> Iterator[Life]:
    yield from _fuse(step)
    for block in step.of("optimizer"):
        item_size = 2 if block.dtype in HALVES else 4
        is_small = block.size < item_size * _LEAST_QUANTIZED
        yield block.scaled((4 if is_small else _QUANTIZED_BYTES) / item_size)
    if step.device_type == "cpu" and (passing := temporaries(step)):
        # There it restores one parameter's state to 32 bits at a time.
        largest = max(block.size for block in step.of("optimizer", "gradient"))
        yield Life(6 * largest, passing[0].born, passing[-1].freed)


def early_zero_grad(step: Step) -> Change | None:
    if not step.trains or not (old := _old_gradients(step)):
        return None
    how = for_framework(
        step,
        "optimizer.step(); optimizer.zero_grad()",
        lightning="def optimizer_step(self, *args): super().optimizer_step(*args); self.zero_grad()",
    )
    size = format_bytes(sum(block.size for block in old))
    evidence = f"The last step's gradients ({size}) are alive during forward."
    return Change("early_zero_grad", _zero_early, False, NO_COST, how, evidence)


def _old_gradients(step: Step) -> list[Block]:
    """Those that last into backward are being accumulated into."""
    old = [block for block in step.of("gradient") if not block.born]
    early = step.backward[len(step.backward) // 10].start if step.backward else 0
    return [block for block in old if block.freed < early]


def _zero_early(step: Step) -> Iterator[Life]:
    is_between = step.traced.stage != "train" and not step.trains
    return (block.scaled(0) for block in (step.of("gradient") if is_between else _old_gradients(step)))
