"""Recomputes spans of operators by running the recorded calls again. No Python of the user's runs twice."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from memcallbacks.errors import PlanError, warn
from memcallbacks.planning.recompute.operators import NodeMode, Operation, is_view, storage_key, tensors_in
from memcallbacks.planning.recompute.patching import CallId, Forward, Recomputer
from memcallbacks.planning.recompute.safety import holds_units
from memcallbacks.planning.recompute.slots import Slot, Tape, thread
from memcallbacks.planning.recompute.state import RandomState, generators_for
from memcallbacks.planning.recompute.tensors import VersionCheck, is_plain, unobserved
from memcallbacks.planning.search.op_candidates import ops_that_rebuild
from memcallbacks.planning.search.problem import OpSpan

_DETACH = torch.ops.aten.detach.default


class OpRecomputer(Recomputer[OpSpan]):
    """Runs a plan at op level: it records each span's operators in place of what they save."""

    _kind, span_type = "op spans", OpSpan
    warned = False

    @cached_property
    def scopes(self) -> dict[CallId, dict[int, OpSpan]]:
        """The spans of each module call, by their first node."""
        scopes: dict[CallId, dict[int, OpSpan]] = {}
        for span in self.spans:
            scopes.setdefault(span.scope, {})[span.first] = span
        return scopes

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"model": None}  # or a copy of one module would take all the others

    def check(self, span: OpSpan) -> None:
        _check(span.scope[0], self.model.get_submodule(span.scope[0]))

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.progress.busy or call not in self.scopes:
            return forward.__wrapped__(*args, **kwargs)
        if call not in self.checked:
            _check(forward.name, forward.module)
            self.checked.add(call)
        mode = _Mode(self.scopes[call])
        self.progress.busy = True
        try:
            with mode, saved_tensors_hooks(mode.pack, Slot.unpack):
                result = forward.__wrapped__(*args, **kwargs)
            mode.finish()
        finally:
            self.progress.busy, mode.tape = False, None
        if mode.strayed and not self.warned:
            self.warned = True
            warn(
                f"the model ran other operators than its plan expects ({mode.strayed}). Such a step keeps "
                'its activations from there on, and may exceed the budget. Plan again, or use level="module".'
            )
        return result


def _check(name: str, module: nn.Module) -> None:
    if holds_units(module):
        raise PlanError(
            f"Cannot recompute operators across the FSDP units in {name or 'the model'}. "
            "Make the plan on the model as it is trained."
        )


class _Mode(NodeMode):
    """Follows the operators of one scope, and hands those of each span to a tape."""

    def __init__(self, spans: dict[int, OpSpan]) -> None:
        super().__init__()
        self.pending = dict(spans)
        self.tape: _OpTape | None = None
        self.strayed: OpSpan | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not thread.replaying and func is not _DETACH:
            self._follow()
            if self.tape and not is_view(func):
                operation = Operation(func, args, kwargs)
                if operation.replayable and self.tape.expects() == operation.name:
                    return self.tape.record(operation, func, args, kwargs)
                self._stray(self.tape.span)
        return func(*args, **kwargs)

    def pack(self, tensor: torch.Tensor) -> Slot:
        self._follow()
        return self.tape.pack(tensor) if self.tape else Slot(tensor)

    def finish(self) -> None:
        self._close()
        if self.pending:
            self._stray(next(iter(self.pending.values())))

    def _follow(self) -> None:
        if self.tape and self.tape.replayed:  # a gradient was taken halfway
            self._stray(self.tape.span)
        if self.advance():
            if self.tape and self.node > self.tape.span.last:
                self._close()
            if span := self.pending.pop(self.node, None):
                self.tape = _OpTape(span)

    def _close(self) -> None:
        if self.tape and self.tape.expects():
            self._stray(self.tape.span)
        elif self.tape:
            self.tape.close()
            self.tape = None

    def _stray(self, span: OpSpan) -> None:
        """Give up for this pass, and bring back what was dropped while that is still safe."""
        tape, self.tape, self.strayed = self.tape, None, span
        self.pending.clear()
        if tape:
            tape.rebuild()


class _View(NamedTuple):
    """Stands for a tensor on a storage that the span made."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def on(self, storages: dict[int, torch.UntypedStorage]) -> torch.Tensor:
        storage = storages[self.storage]
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


@dataclass
class _RecordedOp:
    """One operator call, with all that is needed to run it again."""

    func: Any
    writes: list[int]
    reads: list[int] = field(default_factory=list)
    creates: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # of the new storages, among the tensors that it returns
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    kept: list[torch.Tensor] = field(default_factory=list)  # the arguments that the span did not make
    version_checks: list[VersionCheck] = field(default_factory=list)
    random: RandomState | None = None

    def run(self, storages: dict[int, torch.UntypedStorage]) -> None:
        args, kwargs = _mapped(self.args, self.kwargs, _View, lambda view: view.on(storages))
        with self.random.restored() if self.random else nullcontext():
            outputs = tensors_in(self.func(*args, **kwargs))
        for storage, place in zip(self.creates, self.places, strict=True):
            storages[storage] = outputs[place].untyped_storage()


class _OpTape(Tape[OpSpan]):
    """The operators of one span in one forward pass."""

    def __init__(self, span: OpSpan) -> None:
        super().__init__(span)
        self._n_seen = 0
        self._ops: list[_RecordedOp] = []
        self._storages: dict[Any, int] = {}
        self._slots: list[tuple[weakref.ref[Slot], _View]] = []

    def expects(self) -> str | None:
        return self.span.ops[self._n_seen] if self._n_seen < len(self.span.ops) else None

    def record(self, operation: Operation, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._n_seen += 1
        if self._n_seen - 1 in self.span.kept:
            return func(*args, **kwargs)
        writes = [view.storage for view in map(self._view, operation.written) if view]
        overwritten = operation.written if writes or operation.schema.allocates else []
        op = _RecordedOp(func, writes)
        if operation.schema.is_random:
            devices = [tensor.device for tensor in operation.inputs] or [_device_of(kwargs)]
            given = [value for value in (*args, *kwargs.values()) if type(value) is torch.Generator]
            op.random = RandomState(generators_for(devices, given), python=False)

        def stand_in(tensor: torch.Tensor) -> _View | torch.Tensor:
            if view := self._view(tensor):
                op.reads.append(view.storage)
                return view
            with unobserved():
                kept = torch.Tensor.detach(tensor)
                op.kept.append(kept.clone() if any(tensor is each for each in overwritten) else kept)
            return op.kept[-1]

        if operation.reads_values:
            op.args, op.kwargs = _mapped(args, kwargs, torch.Tensor, stand_in)

        result = func(*args, **kwargs)

        outputs = tensors_in(result)
        if not operation.reads_values:
            new, op.func = outputs[0], torch.empty_strided
            op.args, op.kwargs = [tuple(new.shape), new.stride()], {"dtype": new.dtype, "device": new.device}
        op.version_checks = [VersionCheck(tensor) for tensor in op.kept]
        known = {storage_key(tensor) for tensor in operation.inputs}
        for place, output in enumerate(outputs):
            if is_plain(output) and (key := storage_key(output)) not in known and key not in self._storages:
                op.creates.append(self._storages.setdefault(key, len(self._storages)))
                op.places.append(place)
        self._ops.append(op)
        return result

    def _view(self, tensor: torch.Tensor) -> _View | None:
        storage = self._storages.get(storage_key(tensor))
        if storage is None:
            return None
        with torch._C.DisableTorchFunction():
            offset = int(tensor.storage_offset())
            return _View(storage, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def pack(self, tensor: torch.Tensor) -> Slot:
        view = self._view(tensor) if is_plain(tensor) else None
        slot = Slot(tensor, self if view else None)
        if view:
            self._slots.append((weakref.ref(slot), view))
        return slot

    def close(self) -> None:
        self._prune()
        self.audit.watch(tensor for op in self._ops for tensor in op.kept)

    def _prune(self) -> None:
        """Let go of the operators that no slot depends on, and so of their inputs."""
        self._slots = [(slot, view) for slot, view in self._slots if slot()]
        self._ops = ops_that_rebuild(self._ops, (view.storage for _, view in self._slots))

    def replay(self) -> None:
        self._prune()
        ops, self._ops = self._ops, []
        if any(check.changed() for op in ops for check in op.version_checks):
            raise self.refusal("one of its inputs has been modified by an inplace operation")
        targets = {view.storage for _, view in self._slots}
        last_use = {storage: op for op in ops for storage in (*op.reads, *op.creates)}
        storages: dict[int, torch.UntypedStorage] = {}
        # Some kernels, such as an LSTM's, make what backward needs only while gradients are on.
        with torch.enable_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            for op in ops:
                op.run(storages)
                storages = {n: s for n, s in storages.items() if n in targets or last_use[n] is not op}
            for reference, view in self._slots:
                if slot := reference():
                    slot.fill(view.on(storages))


def _mapped(args: Any, kwargs: dict[str, Any], kind: type, change: Callable[[Any], Any]) -> tuple[list, dict]:
    """An operator's arguments, with those of one kind changed. It is many times quicker than a pytree."""
    return _visit(args, kind, change), {name: _visit(value, kind, change) for name, value in kwargs.items()}


def _visit(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if issubclass(type(value), kind):
        return change(value)
    return [_visit(item, kind, change) for item in value] if isinstance(value, list | tuple) else value


def _device_of(kwargs: dict[str, Any]) -> torch.device:
    """The device, with its index, of an operator that makes a tensor from nothing."""
    return torch.empty(0, device=kwargs.get("device") or "cpu").device
