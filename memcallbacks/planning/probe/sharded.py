"""The gradients that FSDP2 holds back while it accumulates without reducing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import nn

from memcallbacks.capture.tensors.parallel import fsdp_groups

# The fields of a group or a parameter that holds nothing back. No version of torch has them all.
_REDUCING: dict[str, object] = {
    "reduce_grads": True,
    "all_reduce_grads": True,
    "unsharded_accumulated_grad": None,
    "_post_backward_pending": False,
    "_partial_reduce_output": None,  # a hybrid mesh's shards, before the replicas exchange them
    "_partial_reduce_output_layout": {},
}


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
        for fields in (vars(each) for each in (*_groups(model), *_parameters(model))):
            before = {name: fields[name] for name in _REDUCING if name in fields}
            stack.callback(fields.update, before)
            fields.update({name: copy(_REDUCING[name]) for name in before})
        try:
            yield
        finally:  # the step itself may have turned the reduction off
            for parameter in gathered_parameters(model):
                parameter.grad = None
