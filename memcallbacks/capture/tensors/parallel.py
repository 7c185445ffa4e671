"""What DDP, FSDP and DataParallel hide. It reads private attributes, and can do without them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from memcallbacks.capture import ranks
from memcallbacks.capture.tensors import deepspeed
from memcallbacks.capture.tensors.scan import instances
from memcallbacks.capture.torch_private import in_backward
from memcallbacks.events.model import Trace

DDP = nn.parallel.DistributedDataParallel

# DataParallel splits the batch with the first, and hands out the weights with the second.
_REPLICATION = frozenset({"Scatter", "aten::unflatten_dense_tensors"})


def ran_replicas(trace: Trace) -> bool:
    """Whether a step used DataParallel, the class or the function, on several devices and so on threads."""
    return {span.name for span in trace.spans} >= _REPLICATION


def data_parallel_wrappers() -> list[Any]:
    """Every DDP wrapper and DeepSpeed optimizer on the heap. We may be handed only what is inside them."""
    return instances(DDP, *deepspeed.optimizer_classes()) if ranks.is_distributed() else []


class _Intercept(TorchDispatchMode):
    """Notes each op's first argument, and runs none."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> torch.Tensor:
        self.tensors.append(args[0])
        return torch.empty(0, device="meta")


def buckets_of(wrapper: Any) -> list[torch.Tensor]:
    """DDP's buckets. The reducer shows them to nobody, but passes them to `zeros_like` for copies."""
    if not isinstance(wrapper, DDP):
        return []
    if in_backward():  # in backward, the reducer may hold its lock
        return []
    torch._C._autograd._enable_record_function(False)  # these are not the user's ops
    try:
        with suppress(AttributeError, RuntimeError), _Intercept() as intercept:  # a sparse one has no tensor
            wrapper.reducer._get_zeros_like_grad_buckets()
    finally:
        torch._C._autograd._enable_record_function(True)
    tensors, intercept.tensors = intercept.tensors, []
    return tensors


def fsdp_groups(module: nn.Module) -> list[Any]:
    """The groups of parameters that FSDP2 gathers for this module, if it is a unit."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state: Any = module._get_fsdp_state()  # type: ignore[operator]
    return [*filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])]


def sharded_tensors(module: nn.Module) -> Iterator[tuple[torch.Tensor, str, nn.Module, str]]:
    """Tensor, category, owner and name of the local shards and gather buffers of FSDP or ZeRO at `module`.

    Between steps a unit may be left gathered, and its `parameters()` are then the buffers and not the shards.
    """
    yield from deepspeed.partitions_of(module)
    with suppress(AttributeError):
        if (handle := vars(module).get("_handle")) is not None:
            flat = handle.flat_param
            found = {
                "_flat_param": ("parameter", getattr(flat, "_local_shard", flat)),
                "_flat_param (gathered)": ("communication", getattr(flat, "_full_param_padded", None)),
                "_flat_param.grad": ("gradient", flat.grad),
            }
            yield from ((t, category, module, name) for name, (category, t) in found.items() if t is not None)
        for parameter in (each for group in fsdp_groups(module) for each in group.fsdp_params):
            owner, name = parameter._module_info.module, parameter._module_info.param_name
            yield parameter.sharded_param, "parameter", owner, name
            for gathered in parameter.all_gather_outputs:
                yield gathered, "communication", owner, f"{name} (gathered)"
