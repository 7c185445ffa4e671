"""The gradients that FSDP2 holds back while it accumulates without reducing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from memcallbacks.capture.tensors.parallel import fsdp_groups


def _groups(model: nn.Module) -> list[Any]:
    return list({id(group): group for module in model.modules() for group in fsdp_groups(module)}.values())


def _parameters(model: nn.Module) -> list[Any]:
    return [parameter for group in _groups(model) for parameter in group.fsdp_params]


def gathered_parameters(model: nn.Module) -> list[torch.Tensor]:
    """The whole parameters, whose `grad` is where that is. They are made in the first forward pass."""
    return [each._unsharded_param for each in _parameters(model) if hasattr(each, "_unsharded_param")]


def unreduced_bytes(model: nn.Module) -> int:
    """The size of the whole gradients, if the loop is accumulating them."""
    is_deferred = (
        any(not group.reduce_grads for group in _groups(model))
        or any(each.grad is not None for each in gathered_parameters(model))
        or any(each.unsharded_accumulated_grad is not None for each in _parameters(model))
    )
    trained = [each for each in _parameters(model) if is_deferred and each.sharded_param.requires_grad]
    dtypes = [each.mp_policy.reduce_dtype or each.mp_policy.param_dtype for each in trained]
    shards = (each.sharded_param for each in trained)
    return sum(p.numel() * (dtype or p.dtype).itemsize for p, dtype in zip(shards, dtypes, strict=True))


@contextmanager
def always_reducing(model: nn.Module) -> Iterator[None]:
    """Have each backward pass reduce its own gradients, and leave none of them for a later one."""
    with ExitStack() as stack:
        for group in _groups(model):
            for name in ("reduce_grads", "all_reduce_grads"):
                stack.callback(setattr, group, name, getattr(group, name))
                setattr(group, name, True)
        for each in _parameters(model):
            stack.callback(setattr, each, "unsharded_accumulated_grad", each.unsharded_accumulated_grad)
            each.unsharded_accumulated_grad = None
        try:
            yield
        finally:  # the step itself may have turned the reduction off
            for parameter in gathered_parameters(model):
                parameter.grad = None
