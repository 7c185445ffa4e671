"""What cannot be recomputed safely, and why. The probe plans around it; a live model refuses it."""

from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from memcallbacks.capture.objects import has_base
from memcallbacks.capture.tensors.wrappers import is_fsdp_unit
from memcallbacks.errors import PlanError
from memcallbacks.planning.recompute.tensors import tensors_among, version_of
from memcallbacks.units import lineage

_CONSTANTS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device, torch.Size)
_NOT_SEARCHED = (nn.Module, type, FunctionType, MethodType, ModuleType, torch.Generator)
_MAX_DEPTH = 4

DATA_PARALLEL = (
    "nn.DataParallel cannot run a checkpoint plan: its replicas would call the original's layers. "
    "Use DistributedDataParallel."
)
COMMUNICATES = "it talks to other ranks, which may not be replaying it too"


def bare_model(model: nn.Module) -> nn.Module:
    """The model inside a DDP wrapper. Wrappers that a plan cannot work under are refused."""
    if not isinstance(model, nn.Module):
        raise PlanError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. For a Learner, pass learn.model."
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.DataParallel):
            raise PlanError(DATA_PARALLEL)
        if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
            raise PlanError(
                f"{name or 'The model'} is compiled, and the compiler decides for itself what to save. "
                "Use the uncompiled model, or set torch._functorch.config.activation_memory_budget instead."
            )
        if has_base(type(module), "FullyShardedDataParallel"):
            raise PlanError("Plans work with fully_shard (FSDP2), not with FullyShardedDataParallel.")
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def unit_of(model: nn.Module, name: str) -> str | None:
    """The name of the innermost FSDP unit that holds this module, which may be its own."""
    return next((each for each in reversed(lineage(name)) if is_fsdp_unit(model.get_submodule(each))), None)


def holds_units(module: nn.Module) -> bool:
    return any(is_fsdp_unit(inner) for inner in module.modules() if inner is not module)


def refusal_of(module: nn.Module) -> str | None:
    """Why this module's `forward` cannot be run again, as far as its structure tells."""
    if holds_units(module):
        return "it holds other FSDP units, whose parameters are gone by the time of the replay"
    if any(isinstance(inner, torch.jit.ScriptModule) for inner in module.modules()):
        return "it holds TorchScript, whose buffers cannot be put back"
    if any(isinstance(inner, nn.SyncBatchNorm) for inner in module.modules()):
        return COMMUNICATES
    return None


class ObjectSnapshot:
    """What an object of the user's holds right now, to tell later whether it was changed."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._facts = self._read()

    @classmethod
    def of(cls, values: Iterable[Any]) -> list["ObjectSnapshot"]:
        return [cls(value) for value in values if _is_object(value)]

    def changed(self) -> bool:
        return self._read() != self._facts

    def tensors(self) -> list[torch.Tensor]:
        return tensors_among(_parts(self.value, _MAX_DEPTH))

    def is_cache(self) -> bool:
        return has_base(type(self.value), "Cache")

    def refusal(self) -> str:
        reason = f"it works on a {type(self.value).__name__} that changes, so a second run would differ"
        return f"{reason}. Pass use_cache=False when training" if self.is_cache() else reason

    def _read(self) -> list[Any]:
        return [_fact(part) for part in _parts(self.value, _MAX_DEPTH)]


def _is_object(value: Any) -> bool:
    return not issubclass(type(value), (torch.Tensor, *_CONSTANTS, *_NOT_SEARCHED))


def _fact(part: Any) -> Any:
    if isinstance(part, torch.Tensor):
        return id(part), version_of(part)
    return part if isinstance(part, _CONSTANTS) else id(part)


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and _is_object(value):
        if isinstance(value, list | tuple | set):
            children = value
        else:
            children = list((value if type(value) is dict else getattr(value, "__dict__", {})).values())
            children += dict.values(value) if isinstance(value, dict) and type(value) is not dict else ()
        for child in children:
            yield from _parts(child, depth - 1)
