"""Watch one forward pass: its module calls, or its operators. What they note refers to marks."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from memcallbacks.capture.torch_private import nodes_made
from memcallbacks.errors import PlanError
from memcallbacks.planning.probe.marks import Mark, Marker
from memcallbacks.planning.recompute.module_spans import flatten_arguments
from memcallbacks.planning.recompute.operators import NodeMode, Operation, is_view, storage_key, tensors_in
from memcallbacks.planning.recompute.patching import CallId, Forward, Interceptor
from memcallbacks.planning.recompute.safety import ObjectSnapshot, holds_units, refusal_of
from memcallbacks.planning.recompute.tensors import VersionCheck, is_plain, tensors_among, version_of
from memcallbacks.planning.search.step import OpCall

_MODULE_INTERNALS = set(vars(nn.Module())) | {"forward"}


class Observer(Interceptor):
    """Follows the module calls of one of the probe's passes."""

    def __init__(self, marker: Marker) -> None:
        super().__init__({})
        self.marker = marker

    def before_save(self) -> None:
        """Called whenever autograd is about to save a tensor."""

    def after_forward(self) -> None:
        """Called when the loss has been computed."""


class Inspector(Observer):
    """Finds the calls that cannot be run twice. It keeps arguments alive, so its pass is not measured."""

    def __init__(self, marker: Marker) -> None:
        super().__init__(marker)
        self.refusals: dict[CallId, str] = {}
        self.overwritten: dict[CallId, list[bool]] = {}
        self._stack: list[tuple[CallId, nn.Module]] = []
        self._checks: list[Callable[[], None]] = []

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        module, leaves = forward.module, flatten_arguments(args, kwargs)[0]
        if reason := refusal_of(module):
            self.refusals[call] = reason
        inputs = [VersionCheck(leaf, keep=False) for leaf in tensors_among(leaves)]
        objects = ObjectSnapshot.of(leaves)
        values = [value for name, value in vars(module).items() if name not in _MODULE_INTERNALS and call[0]]
        values += module._parameters.values()
        state: list[VersionCheck | ObjectSnapshot] = [VersionCheck(value) for value in tensors_among(values)]
        state += ObjectSnapshot.of(value for value in values if type(value) not in (dict, list, set))
        calls = [call, *(caller for caller, _ in self._stack)]

        def check() -> None:
            self.overwritten[call] = [version.changed() for version in inputs]
            for snapshot in objects:
                if snapshot.changed() and snapshot.is_cache():
                    raise PlanError(f"Cannot recompute {call[0] or 'the model'}: {snapshot.refusal()}.")
                if snapshot.changed():
                    self.refusals[call] = snapshot.refusal()
            if any(part.changed() for part in state):
                self.refusals.update(dict.fromkeys(calls, f"{call[0]} changes its own state in place"))

        self._checks.append(check)
        self._stack.append((call, module))
        try:
            with register_module_forward_pre_hook(self._check_owner) if len(calls) == 1 else nullcontext():
                return forward.__wrapped__(*args, **kwargs)
        finally:
            self._stack.pop()

    def _check_owner(self, module: nn.Module, _: tuple) -> None:
        """Sees every module that is called, those outside the model too."""
        if any(buffer is not None for buffer in module._buffers.values()):
            for caller, outer in reversed(self._stack):
                if caller[0] and module not in outer.modules():
                    kind = type(module).__name__
                    self.refusals[caller] = f"it calls a {kind} whose buffers are not its own to put back"

    def after_forward(self) -> None:
        checks, self._checks = self._checks, []
        for check in checks:
            check()


@dataclass
class SeenCall:
    """A module call, with marks where it will have ticks."""

    call: CallId
    start: Mark  # with the blocks of the inputs, and then of tensors in objects among the arguments
    first_node: int
    inputs: list[int | None]
    copied_bytes: int
    attributes: dict[Any, int]  # the bytes of each storage that an attribute held at the start
    end: Mark = field(init=False)  # with the blocks of the outputs
    last_node: int = 0
    outputs: list[int] = field(default_factory=list)
    children: list["SeenCall"] = field(default_factory=list)


class CallObserver(Observer):
    """Notes the tree of module calls, for a plan at module level."""

    def __init__(self, marker: Marker) -> None:
        super().__init__(marker)
        self.calls: list[SeenCall] = []
        self._siblings = self.calls
        self._tokens = WeakIdKeyDictionary()
        self._n_tokens = 0

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        seen, siblings = self._begin(call, forward.module, flatten_arguments(args, kwargs)[0]), self._siblings
        siblings.append(seen)
        self._siblings = seen.children
        result = None
        try:
            result = forward.__wrapped__(*args, **kwargs)
            return result
        finally:
            self._siblings = siblings
            outputs = tensors_among(tree_leaves(result))
            with self.marker.pause(outputs) as seen.end:
                seen.outputs = [self._token(tensor) for tensor in outputs]
                # A replay starts from the attributes as they were, so it keeps those that the call replaced.
                replaced = seen.attributes.keys() - self._tensor_attributes(forward.module).keys()
                seen.copied_bytes += sum(seen.attributes[key] for key in replaced)
                seen.last_node = nodes_made()

    def _begin(self, call: CallId, module: nn.Module, leaves: list[Any]) -> SeenCall:
        inputs = tensors_among(leaves)
        hidden = [tensor for snapshot in ObjectSnapshot.of(leaves) for tensor in snapshot.tensors()]
        with self.marker.pause([*inputs, *hidden]) as start:
            tokens = [*map(self._token, inputs), *(None for _ in hidden)]
            copied = sum(self._block_bytes(b) for b in module.buffers() if b.device == self.marker.device)
            node = nodes_made()
            return SeenCall(call, start, node, tokens, copied, self._tensor_attributes(module))

    def _tensor_attributes(self, module: nn.Module) -> dict[Any, int]:
        values = [value for inner in module.modules() for value in vars(inner).values()]
        tensors = [value for value in values if issubclass(type(value), torch.Tensor) and is_plain(value)]
        on_device = [tensor for tensor in tensors if tensor.device == self.marker.device]
        return {storage_key(tensor): tensor.untyped_storage().nbytes() for tensor in on_device}

    def _block_bytes(self, tensor: torch.Tensor) -> int:
        grain = 512 if tensor.is_cuda else 1
        return -(-tensor.numel() * tensor.element_size() // grain) * grain

    def _token(self, tensor: torch.Tensor) -> int:
        version, token = self._tokens.get(tensor, (None, 0))
        if version != version_of(tensor):
            token = self._n_tokens = self._n_tokens + 1
            self._tokens[tensor] = version_of(tensor), token
        return token


class SeenOp(NamedTuple):
    """An operator call, and the marks that will give it its ticks."""

    call: OpCall
    start: Mark
    end: Mark


@dataclass
class SeenScope:
    """An outermost module call, and the operators of each of its nodes."""

    call: CallId
    nodes: list[tuple[Mark, str, list[SeenOp]]] = field(default_factory=list)
    end: Mark = field(init=False)


class OpObserver(Observer):
    """Notes every operator, for a plan at op level."""

    def __init__(self, marker: Marker) -> None:
        super().__init__(marker)
        self.scopes: list[SeenScope] = []
        self.storages: dict[Any, int] = {}
        self.storage_marks: list[tuple[Mark, int]] = []  # by storage number: where to look up its block
        self.module = ""
        self._mode: _Mode | None = None

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        outer, self.module = self.module, forward.name
        try:
            if self._mode or holds_units(forward.module):
                return forward.__wrapped__(*args, **kwargs)
            self.scopes.append(scope := SeenScope(call))
            self._mode = _Mode(self, scope)
            try:
                with self._mode:
                    return forward.__wrapped__(*args, **kwargs)
            finally:
                self._mode, scope.end = None, self.marker.mark()
        finally:
            self.module = outer

    def before_save(self) -> None:
        if self._mode:
            self._mode.follow()

    def number(self, tensors: list[torch.Tensor], mark: Mark) -> list[int]:
        """The numbers of the storages of a mark's tensors."""
        numbers = [self.storages.setdefault(storage_key(tensor), len(self.storages)) for tensor in tensors]
        for place, number in enumerate(numbers):
            if number == len(self.storage_marks):
                self.storage_marks.append((mark, place))
        return numbers


class _Mode(NodeMode):
    """Hands the operators of one scope to its observer."""

    def __init__(self, observer: OpObserver, scope: SeenScope) -> None:
        super().__init__()
        self.observer, self.nodes = observer, scope.nodes

    def follow(self) -> None:
        if self.advance():
            self.nodes.append((self.observer.marker.mark(), self.observer.module, []))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, observer = kwargs or {}, self.observer
        if func is not torch.ops.aten.detach.default:
            self.follow()
        if is_view(func):
            return func(*args, **kwargs)

        operation = Operation(func, args, kwargs)
        inputs, written = [*filter(is_plain, operation.inputs)], [*filter(is_plain, operation.written)]
        with observer.marker.pause(inputs) as start:
            reads = observer.number(inputs, start)
            writes, n_known = observer.number(written, start), len(observer.storages)
        result = func(*args, **kwargs)
        with observer.marker.pause(outputs := [*filter(is_plain, tensors_in(result))]) as end:
            creates = sorted({number for number in observer.number(outputs, end) if number >= n_known})
            reads = reads if operation.reads_values else []
            written_bytes = sum(tensor.numel() * tensor.element_size() for tensor in written)
            call = OpCall(operation.name, 0, 0, reads, writes, creates, written_bytes, operation.replayable)
            self.nodes[-1][2].append(SeenOp(call, start, end))
        return result
