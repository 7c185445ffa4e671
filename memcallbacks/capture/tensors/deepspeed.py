"""What DeepSpeed hides. It reads only what its objects have stored, and can do without any of it."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from memcallbacks.capture.tensors.nests import tensors_in
from memcallbacks.capture.tensors.wrappers import registered

# Where its optimizers keep master weights, gradients and buckets. Each stage of ZeRO has its own names.
_HELD = {
    "optimizer": (
        "single_partition_of_fp32_groups",
        "fp32_partitioned_groups_flat",
        "fp32_groups_flat_partition",
        "fp32_groups_flat",
        "fp32_groups",
    ),
    "gradient": (
        "grads_in_partition",
        "averaged_gradients",
        "all_grad_tensors",
        "grad_partitions_flat_buffer",
        "grad_partitions_flat_buffers",
        "fp32_groups_gradients_flat",
    ),
    "communication": ("_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer",),  # before `ipg_buckets`
}


def optimizer_classes() -> list[type]:
    """The base class of DeepSpeed's optimizers, if the program has imported it."""
    module = sys.modules.get("deepspeed.runtime.base_optimizer")
    return [kind] if module and (kind := vars(module).get("DeepSpeedOptimizer")) else []


def held_by(wrappers: list[Any], optimizers: list[Any]) -> Iterator[tuple[torch.Tensor, str, str]]:
    """Tensor, category and name of what is kept by those of its `wrappers` that are around `optimizers`."""
    for stored in map(vars, wrappers):
        if any(stored.get("optimizer") is each for each in optimizers):
            found = [(category, key, stored.get(key)) for category, keys in _HELD.items() for key in keys]
            # A bucket also lists the parameters that are in it.
            buffers = [vars(bucket).get("buffer") for bucket in stored.get("ipg_buckets", {}).values()]
            for category, key, value in [*found, ("communication", "ipg_buckets", buffers)]:
                yield from ((tensor, category, name) for name, tensor in tensors_in(value, key))


def partitions_of(module: nn.Module) -> Iterator[tuple[torch.Tensor, str, nn.Module, str]]:
    """As `sharded_tensors`, under ZeRO 3. A parameter there has data only while it is gathered."""
    for name, parameter in registered(module, "_parameters"):  # looking one up by name could gather it
        if (partition := vars(parameter).get("ds_tensor")) is not None:
            yield partition, "parameter", module, name
            yield parameter, "communication", module, f"{name} (gathered)"
