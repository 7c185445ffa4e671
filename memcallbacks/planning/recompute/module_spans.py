"""Recomputes spans of module calls by calling the modules again."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from memcallbacks.errors import PlanError, warn
from memcallbacks.planning.recompute.caches import has_cache
from memcallbacks.planning.recompute.operators import storage_key, storages_of
from memcallbacks.planning.recompute.patching import CallId, Forward, Recomputer
from memcallbacks.planning.recompute.safety import refusal_of, unit_of
from memcallbacks.planning.recompute.slots import Slot, Tape
from memcallbacks.planning.recompute.state import KernelState, ModuleState
from memcallbacks.planning.recompute.tensors import VersionCheck, is_plain, tensors_among, twin_of, version_of
from memcallbacks.planning.search.problem import ModuleSpan

# Torch 2.6 leaks a custom function's output if a hook raises while it saves. Torch 2.14 does not.
_LEAKY_SAVER = torch.autograd.Function.apply.__code__ if torch.__version__ < "2.14" else None


class ModuleRecomputer(Recomputer[ModuleSpan]):
    """Runs a plan at module level: it records each span's calls in place of what they save."""

    _kind, span_type = "module spans", ModuleSpan

    @cached_property
    def places(self) -> dict[CallId, tuple[ModuleSpan, int]]:
        return {call: (span, index) for span in self.spans for index, call in enumerate(span.calls)}

    def check(self, span: ModuleSpan) -> None:
        names = [name for name, _ in span.calls]
        reasons = [refusal_of(self.model.get_submodule(name)) for name in names]
        if len({unit_of(self.model, name) for name in names}) > 1:
            reasons.append("it reaches across FSDP units, whose parameters are not there at the same time")
        if reason := next(filter(None, reasons), None):
            raise PlanError(f"Cannot recompute {span}: {reason}. Plan on the model as it is trained.")

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        progress = self.progress
        if progress.busy or call not in self.places:
            return forward.__wrapped__(*args, **kwargs)
        span, index = self.places[call]
        if has_cache((*args, *kwargs.values())):  # it would tie the graph to itself, and never be freed
            if forward.module.training:
                warn(
                    "a layer that is given a cache keeps its activations, so the step may exceed the budget."
                )
            return forward.__wrapped__(*args, **kwargs)
        tape = progress.tape and progress.tape()
        # Any grouping of calls gives the right gradients, so a pass that strays from the plan is no error.
        if not tape or tape.replayed or tape.next_place != (span, index):
            if span not in self.checked:
                self.check(span)
                self.checked.add(span)
            tape = _ModuleTape(span)
        progress.busy, progress.tape = True, None
        try:
            result = tape.record(forward, args, kwargs)
        finally:
            progress.busy = False
        tape.next_place = (span, index + 1)
        if index + 1 < len(span.calls):
            # Until a tensor is saved, no slot keeps the tape alive.
            progress.tape = weakref.ref(tape) if tape.slots else lambda: tape
        return result


def flatten_arguments(args: tuple, kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """A call's leaves, and their structure. It copies the containers, which the caller may go on to change.

    Attributes of tensors count as arguments too: fastai hands a block its skip connection as `x.orig`.
    """
    leaves = enumerate(tree_leaves((args, kwargs)))
    tensors = [(place, leaf) for place, leaf in leaves if isinstance(leaf, torch.Tensor) and is_plain(leaf)]
    return tree_flatten((args, kwargs, {place: dict(vars(leaf)) for place, leaf in tensors if vars(leaf)}))


class _Result(NamedTuple):
    """Stands for a tensor that an earlier call of the span returned."""

    call: int
    leaf: int


class _Done(Exception):
    """Ends a replay at the last tensor that is needed."""


class _RecordedCall:
    """One module call, with all that is needed to run it again."""

    def __init__(
        self, forward: Forward, leaves: list[Any], structure: Any, devices: set[torch.device]
    ) -> None:
        self.forward, self.leaves, self.structure = forward.__wrapped__, leaves, structure
        self.state = ModuleState(forward.module, [leaf for leaf in leaves if type(leaf) is not _Result])
        self.inputs = [*tensors_among(leaves), *self.state.own]
        devices = devices | {tensor.device for tensor in self.state.own}
        self.state.add_globals(devices)
        self.kernels = KernelState(devices)
        self._arguments = [VersionCheck(leaf) for leaf in tensors_among(leaves)]
        self._own = [VersionCheck(tensor) for tensor in self.state.own]

    def refusal(self) -> str | None:
        if any(check.changed() for check in self._arguments):
            return "one of its inputs has been modified by an inplace operation. Plan again for this model"
        if any(check.changed() for check in self._own):
            return "one of its parameters or tensors has been modified by an inplace operation"
        return None

    def run(self, results: dict[_Result, torch.Tensor]) -> Any:
        leaves = [results[leaf] if type(leaf) is _Result else leaf for leaf in self.leaves]
        args, kwargs, attributes = tree_unflatten(leaves, self.structure)
        with self.kernels.restored(), self.state.restored(), ExitStack() as stack:
            for place, values in attributes.items():
                vars(leaves[place]).update(values)
                stack.callback(vars(leaves[place]).clear)  # they may lead back to the tensor
            return self.forward(*args, **kwargs)


class _ModuleTape(Tape[ModuleSpan]):
    """The module calls of one span in one forward pass."""

    def __init__(self, span: ModuleSpan) -> None:
        super().__init__(span)
        self.next_place: tuple[ModuleSpan, int] | None = None
        self.slots: list[weakref.ref[Slot]] = []
        self._calls: list[_RecordedCall] = []
        self._older: set[object] = set()  # storages that the span did not make
        self._stand_ins = WeakIdKeyDictionary()  # tensor: its version, and what a replay gets in its place

    def record(self, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        leaves, structure = flatten_arguments(args, kwargs)
        devices = {leaf.device for leaf in tensors_among(leaves)}
        call = _RecordedCall(forward, [self._stand_in(leaf) for leaf in leaves], structure, devices)
        self._calls.append(call)
        self.audit.watch(call.inputs)
        self._older |= storages_of(call.inputs) | call.state.copied
        versions = [*map(version_of, call.state.tensors)]
        with saved_tensors_hooks(self._pack, Slot.unpack):
            result = forward.__wrapped__(*args, **kwargs)
        if reason := call.refusal():
            raise self.refusal(reason)
        if versions != [*map(version_of, call.state.tensors)]:
            raise self.refusal("it changes a tensor in place, which a second run would change again")
        for index, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, torch.Tensor):
                self._stand_ins[leaf] = version_of(leaf), _Result(len(self._calls) - 1, index)
        return result

    def _pack(self, tensor: torch.Tensor) -> Slot:
        # What is older than the span is there anyway. If it is kept, backward sees it just as without a plan.
        slot = (
            Slot(tensor, self, keep=storage_key(tensor) in self._older) if is_plain(tensor) else Slot(tensor)
        )
        self.slots.append(weakref.ref(slot))
        return slot

    def _stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        version, stand_in = self._stand_ins.get(leaf, (None, None))
        # One stand-in for each tensor: attention layers look at whether `query is key`.
        if version != version_of(leaf):
            stand_in = twin_of(leaf)
            self._stand_ins[leaf] = version_of(leaf), stand_in
        return stand_in

    def replay(self) -> None:
        calls, self._calls, self._stand_ins = self._calls, [], WeakIdKeyDictionary()
        if self.next_place is None:
            raise self.refusal("it takes a gradient within its own forward pass. Plan again for this model")
        if reason := next(filter(None, (call.refusal() for call in calls)), None):
            raise self.refusal(reason)
        slots = [slot if slot and slot.tape else None for slot in (ref() for ref in self.slots)]
        while slots and not slots[-1]:
            slots.pop()
        waiting = slots[::-1]

        def fill(tensor: torch.Tensor) -> None:
            if waiting and (slot := waiting.pop()):
                slot.fill(tensor)
            if not waiting and sys._getframe(1).f_code is not _LEAKY_SAVER:
                raise _Done

        with suppress(_Done), torch.enable_grad(), saved_tensors_hooks(fill, _never_unpacked):
            _run(calls)
        if waiting:
            raise self.audit.mismatch()


def _never_unpacked(_: None) -> torch.Tensor:
    raise PlanError("A module takes a gradient within its own forward pass. Plan again for this model.")


def _run(calls: list[_RecordedCall]) -> None:
    last_use = {leaf: n for n, call in enumerate(calls) for leaf in call.leaves if type(leaf) is _Result}
    results: dict[_Result, torch.Tensor] = {}
    for index, call in enumerate(calls):
        results.update(_results(index, call.run(results)))
        results = {key: tensor for key, tensor in results.items() if last_use.get(key, 0) > index}


def _results(call: int, result: Any) -> Iterator[tuple[_Result, torch.Tensor]]:
    return ((_Result(call, index), leaf) for index, leaf in enumerate(tree_leaves(result)))
