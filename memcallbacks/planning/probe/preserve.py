"""Lets the probe run real training steps, and afterwards puts everything back as it was."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map

from memcallbacks.capture.objects import has_base, is_a
from memcallbacks.capture.tensors.nests import tensors_in
from memcallbacks.capture.tensors.scan import gradient_of, instances, owned
from memcallbacks.capture.tensors.storages import parts_of
from memcallbacks.capture.tensors.wrappers import unwrap_model, unwrap_optimizers
from memcallbacks.planning.probe.backups import Backup, Refill
from memcallbacks.planning.probe.sharded import always_reducing
from memcallbacks.planning.recompute.snapshots import Snapshot
from memcallbacks.planning.recompute.state import RandomState, generators_for
from memcallbacks.planning.recompute.tensors import span_of, tensors_among

_TORCH_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]


class _Surroundings(Snapshot):
    """A snapshot that takes in every module that it meets, such as a metric, and no data set."""

    def _enter(self, value: Any, level: list[Any], inner: list[Any]) -> None:
        if is_a(value, nn.Module):
            self._seen.add(id(value))
            self.add([vars(unwrap_model(value))])  # half of DDP's state is in C++, and cannot go back
        elif not has_base(type(value), "Dataset", "DataLoader", "DataLoaders"):
            super()._enter(value, level, inner)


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


class _Stretch(NamedTuple):
    """Some of a storage's bytes."""

    storage: torch.UntypedStorage
    start: int
    end: int

    def put_back(self, refill: Refill) -> None:
        if self.storage.nbytes() < self.end:
            self.storage.resize_(self.end)
        refill(self.storage[self.start : self.end])


def _stretches(tensors: Iterable[torch.Tensor], *, whole: bool) -> set[_Stretch]:
    """Their storages, or only the parts that they span: a batch may be a slice of a whole data set."""
    with torch._C.DisableTorchFunction():
        return {
            _Stretch(owner, *((0, size) if whole or part.is_nested or not part.numel() else span_of(part)))
            for tensor in tensors
            for part, _, size, owner in parts_of(tensor)
            if isinstance(owner, torch.UntypedStorage)
        }


@contextmanager
def preserved(
    model: nn.Module,
    optimizers: Sequence[Any],
    owners: Sequence[Any],
    batch: Any,
    device: torch.device,
    backup: Backup,
) -> Iterator[Callable[[], None]]:
    """Put all state back at the end of the block. Inside, no tensor has a gradient yet.

    It yields a function that puts back the weights, the batch and the random state, for another pass.
    """
    with ExitStack() as stack:
        heap = instances(torch.Tensor, torch.optim.Optimizer)
        tensors = owned(tensors_among(heap))
        optimizers = [*optimizers, *_stepped_in_backward(heap, optimizers)]
        parameters, given = parameters_of(model, optimizers), Snapshot([batch])
        stack.callback(given.restore)
        contents = _Surroundings([*model.modules(), *map(vars, owners)])
        stack.callback(contents.restore)
        random = RandomState(generators_for([device]))
        stack.callback(random.restore)

        inputs, state = _stretches(given.tensors, whole=False), state_of(model, optimizers)
        known = set(map(id, state))
        # A teacher's weights are among what is found, and would double the copy.
        others = [each for each in contents.tensors if id(each) not in known and not is_a(each, nn.Parameter)]
        refills = {}
        for each in inputs | _stretches(state, whole=True) | _stretches(others, whole=False):
            refills[each] = partial(each.put_back, backup(each.storage[each.start : each.end]))
            stack.callback(refills[each])
        changing = inputs | _stretches((each for each in parameters if each.requires_grad), whole=True)
        for parameter in parameters:
            stack.callback(_point_back, parameter, parameter.data)
            # A graph that the user has built already would otherwise take its weights for overwritten.
            stack.enter_context(torch.autograd._unsafe_preserve_version_counter(parameter))

        # The loss may reach leaves that belong to neither the model nor the optimizer.
        with torch._C.DisableTorchFunction():
            leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
            leaves += [parameter for parameter in parameters if parameter.is_leaf]
        for leaf in {id(leaf): leaf for leaf in leaves}.values():
            stack.callback(_set_gradient, leaf, gradient_of(leaf))
            _set_gradient(leaf, None)
        del heap, tensors, state, others  # or nothing that is alive now could die in a pass
        stack.enter_context(always_reducing(model))

        hooks = [vars(_TORCH_OPTIMIZER)[f"_global_optimizer_{when}_hooks"] for when in ("pre", "post")]
        for optimizer in unwrap_optimizers(optimizers):
            for entries in (vars(optimizer), optimizer.state, *optimizer.param_groups):
                stack.callback(_refill, entries, dict(entries))
            copies = {key: tree_map(lambda leaf: leaf, held) for key, held in optimizer.state.items()}
            optimizer.state.update(copies)
            hooks += [vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
        for entries in hooks:
            stack.callback(_refill, entries, dict(entries))
            entries.clear()

        def reset() -> None:
            random.restore()
            given.restore()
            for stretch in changing:
                refills[stretch]()

        yield reset


def _stepped_in_backward(heap: list[Any], known: Sequence[Any]) -> Iterator[Any]:
    """The optimizers that a hook on one of their parameters may step."""
    for each in heap:
        if is_a(each, torch.optim.Optimizer) and not any(each is other for other in known):
            parameters = (p for group in getattr(each, "param_groups", ()) for p in group["params"])
            if any(parameter._post_accumulate_grad_hooks for parameter in parameters):
                yield each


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
