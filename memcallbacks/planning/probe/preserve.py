"""Lets the probe run real training steps, and afterwards puts everything back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from memcallbacks.capture.tensors.nests import tensors_in
from memcallbacks.capture.tensors.scan import gradient_of, instances
from memcallbacks.capture.tensors.storages import parts_of
from memcallbacks.capture.tensors.wrappers import unwrap_optimizers
from memcallbacks.planning.recompute.state import RandomState, attributes_of, generators_for


def parameters_of(model: nn.Module, optimizers: Sequence[Any]) -> list[torch.Tensor]:
    stepped = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    return list({id(parameter): parameter for parameter in (*model.parameters(), *stepped)}.values())


def state_of(model: nn.Module, optimizers: Sequence[Any]) -> list[torch.Tensor]:
    """Every tensor that a training step may change."""
    parameters = parameters_of(model, optimizers)
    holders = [*map(gradient_of, parameters)]
    holders += [value for module in model.modules() for value in vars(module).values()]
    holders += [state for optimizer in unwrap_optimizers(optimizers) for state in optimizer.state.values()]
    holders += [value for optimizer in unwrap_optimizers(optimizers) for value in vars(optimizer).values()]
    return [*parameters, *model.buffers(), *(t for holder in holders for _, t in tensors_in(holder, ""))]


def storages_by_address(tensors: Any) -> dict[tuple[torch.device, int], torch.UntypedStorage]:
    parts = (part for tensor in tensors for part in parts_of(tensor))
    return {(p.owner.device, p.address): p.owner for p in parts if isinstance(p.owner, torch.UntypedStorage)}


@contextmanager
def preserved(
    model: nn.Module, optimizers: Sequence[Any], batch: Any, device: torch.device
) -> Iterator[RandomState]:
    """Put all state back at the end of the block. Inside, no tensor has a gradient yet."""
    with ExitStack() as stack:
        values = [value for module in model.modules() for value in vars(module).values()]
        random = RandomState(generators_for([device], values))
        stack.callback(random.restore)

        tensors = [*state_of(model, optimizers), *(tensor for _, tensor in tensors_in(batch, ""))]
        for storage in storages_by_address(tensors).values():
            copy = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            stack.callback(_copy_back, storage, copy)
        for parameter in parameters_of(model, optimizers):
            stack.callback(_point_back, parameter, parameter.data)
            # A graph that the user has built already would otherwise take its weights for overwritten.
            stack.enter_context(torch.autograd._unsafe_preserve_version_counter(parameter))

        # The loss may reach leaves that belong to neither the model nor the optimizer.
        with torch._C.DisableTorchFunction():
            leaves = [tensor for tensor in instances(torch.Tensor) if tensor.requires_grad and tensor.is_leaf]
            leaves += [parameter for parameter in parameters_of(model, optimizers) if parameter.is_leaf]
        for leaf in {id(leaf): leaf for leaf in leaves}.values():
            stack.callback(_set_gradient, leaf, gradient_of(leaf))
            _set_gradient(leaf, None)

        for module in model.modules():
            stack.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", attributes_of(module))
        for optimizer in unwrap_optimizers(optimizers):
            for entries in (vars(optimizer), optimizer.state, *optimizer.param_groups):
                stack.callback(_refill, entries, dict(entries))
            copies = {key: tree_map(lambda leaf: leaf, state) for key, state in optimizer.state.items()}
            optimizer.state.update(copies)
        yield random


def _copy_back(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    if storage.nbytes() < copy.nbytes():
        storage.resize_(copy.nbytes())
    storage[: copy.nbytes()].copy_(copy)


def _point_back(parameter: torch.Tensor, data: torch.Tensor) -> None:
    """Give a parameter its own data again, after an optimizer has assigned to `.data`."""
    if storages_by_address([parameter]).keys() != storages_by_address([data]).keys():
        parameter.data = data


def _set_gradient(leaf: torch.Tensor, gradient: torch.Tensor | None) -> None:
    with torch._C.DisableTorchFunction():
        if leaf.grad is not gradient:
            leaf.grad = gradient


def _refill(entries: dict, original: dict) -> None:
    entries.clear()
    entries.update(original)
