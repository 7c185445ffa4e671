"""Recognizes other libraries' classes without importing them, and finds what their wrappers hold."""

from typing import Any

from torch import nn

# Wrappers keep the real module under one of these names, which the user never wrote.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPED_BY_FABRIC = ("_forward_module", "_original_module")


def has_base(kind: type, *names: str) -> bool:
    """Whether a class is or derives from one of these, each named with its module or without."""
    bases = ((vars(base).get("__module__"), base.__name__) for base in kind.__mro__)  # some have no module
    return any(name in names or f"{module}.{name}" in names for module, name in bases)


def wraps(module: nn.Module, key: str) -> bool:
    """Whether the module is a mere wrapper around its child of that name."""
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return key in _WRAPPED + _WRAPPED_BY_FABRIC or (key == "module" and is_parallel)


def unwrap_model(module: nn.Module) -> nn.Module:
    inner = next((child for key, child in module.named_children() if wraps(module, key)), None)
    return module if inner is None else unwrap_model(inner)


def unwrap_optimizers(optimizers: Any) -> list[Any]:
    """The optimizers, and after them those that they wrap, where ZeRO and fastai keep their state."""
    found = list(optimizers)
    for optimizer in found:  # the list grows as we go
        held = getattr(optimizer, "__dict__", {}).values()
        found += [each for each in held if has_base(type(each), "Optimizer") and each not in found]
    return found


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether FSDP2 gathers and frees this module's parameters together."""
    return has_base(type(module), "FSDPModule")


def class_name(module: nn.Module) -> str:
    """The name of the module's class as the user wrote it, without the prefix that FSDP2 adds."""
    return type(module).__name__.removeprefix("FSDP" if is_fsdp_unit(module) else "")
