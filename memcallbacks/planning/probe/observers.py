"""Watch one forward pass: its module calls, or its operators. What they note refers to marks."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from memcallbacks.capture.torch_private import nodes_made
from memcallbacks.planning.probe.marks import Mark, Marker
from memcallbacks.planning.recompute.caches import has_cache
from memcallbacks.planning.recompute.fingerprints import Fingerprint
from memcallbacks.planning.recompute.module_spans import flatten_arguments
from memcallbacks.planning.recompute.operators import (
    NodeMode,
    Operation,
    is_view,
    storage_key,
    storages_of,
    tensors_in,
)
from memcallbacks.planning.recompute.patching import CallId, Forward, Interceptor
from memcallbacks.planning.recompute.safety import holds_units, refusal_of
from memcallbacks.planning.recompute.snapshots import Snapshot
from memcallbacks.planning.recompute.state import ModuleState
from memcallbacks.planning.recompute.tensors import VersionCheck, is_plain, tensors_among, version_of
from memcallbacks.planning.search.step import OpCall

_IS_GIVEN_A_CACHE = "it is given a cache. Pass use_cache=False if the step does not need one"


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
    """Finds the calls that cannot be run twice. It keeps no tensor alive beyond a call."""

    def __init__(self, marker: Marker) -> None:
        super().__init__(marker)
        self.refusals: dict[CallId, str] = {}
        self.overwritten: dict[CallId, list[bool]] = {}
        self._stack: list[tuple[CallId, nn.Module]] = []
        self._versions: list[tuple[CallId, list[VersionCheck], list[VersionCheck]]] = []  # inputs, own state

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        module, leaves = forward.module, flatten_arguments(args, kwargs)[0]
        if reason := refusal_of(module) or (has_cache(leaves) and _IS_GIVEN_A_CACHE):
            self.refusals[call] = reason
        inputs, (own, held) = tensors_among(leaves), _state_of(module, leaves) if call[0] else ([], [])
        self._versions.append((call, _version_checks(inputs), _version_checks(own)))
        versions = _version_checks(held)
        # Only their values show a write through `.data`. A child's parameters are left to its own call.
        values = (*vars(module).values(), *module._parameters.values()) if call[0] and not reason else ()
        written = [(tensor, Fingerprint(tensor)) for tensor in tensors_among(values)]
        fingerprints = [Fingerprint(tensor) for tensor in inputs]
        given = _storages_in_objects(leaves)
        del own, held, values

        self._stack.append((call, module))
        try:
            is_outermost = len(self._stack) == 1
            with register_module_forward_pre_hook(self._check_owner) if is_outermost else nullcontext():
                return forward.__wrapped__(*args, **kwargs)
        finally:
            self.overwritten[call] = [*map(_has_changed, inputs, fingerprints)]
            if any(check.changed() for check in versions) or any(_has_changed(*each) for each in written):
                for caller, _ in self._stack:
                    self.refusals.setdefault(caller, _changes_itself(call))
            if _storages_in_objects(leaves) - given:  # a span would keep the object, and so these
                self.refusals.setdefault(call, "it leaves tensors in an object that it is given")
            self._stack.pop()

    def _check_owner(self, module: nn.Module, _: tuple) -> None:
        """Sees every module that is called, those outside the model too."""
        if any(buffer is not None for buffer in module._buffers.values()):
            for caller, outer in reversed(self._stack):
                if caller[0] and module not in outer.modules():
                    kind = type(module).__name__
                    self.refusals[caller] = f"it calls a {kind} whose buffers are not its own to put back"

    def after_forward(self) -> None:
        versions, self._versions = self._versions, []
        for call, inputs, own in versions:
            pairs = zip(self.overwritten[call], inputs, strict=True)
            self.overwritten[call] = [written or check.changed() for written, check in pairs]
            if any(check.changed() for check in own):
                self.refusals.setdefault(call, _changes_itself(call))


def _state_of(module: nn.Module, leaves: list[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """A call's own tensors, and all that a replay would put back by reference. Buffers are in neither."""
    state = ModuleState(module, _objects_among(leaves), copy_buffers=False)
    return state.own, state.tensors


def _objects_among(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]


def _storages_in_objects(leaves: list[Any]) -> set[object]:
    return storages_of(Snapshot(_objects_among(leaves)).tensors)


def _version_checks(tensors: list[torch.Tensor]) -> list[VersionCheck]:
    return [VersionCheck(tensor, keep=False) for tensor in tensors]


def _has_changed(tensor: torch.Tensor, before: Fingerprint) -> bool:
    return not before.matches(Fingerprint(tensor))


def _changes_itself(call: CallId) -> str:
    return f"{call[0]} changes its own state in place"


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
        self._new_token = count(1).__next__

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
            self._end(seen, forward.module, tensors_among(tree_leaves(result)))

    def _end(self, seen: SeenCall, module: nn.Module, outputs: list[torch.Tensor]) -> None:
        held: dict[Any, torch.Tensor] = {}

        def results() -> Iterator[torch.Tensor]:  # lazily, so that the search is not timed
            held.update(self._held_by(module))
            yield from outputs
            # A replay lets go of what it leaves on the module when the call ends, as of an unused output.
            yield from (tensor for key, tensor in held.items() if key not in seen.attributes)

        with self.marker.pause(results()) as seen.end:
            left = [self._new_token() for _ in held.keys() - seen.attributes.keys()]
            seen.outputs = [*map(self._token, outputs), *left]
            # A replay starts from the attributes as they were, so it keeps those that the call replaced.
            seen.copied_bytes += sum(size for key, size in seen.attributes.items() if key not in held)
            seen.last_node = nodes_made()

    def _begin(self, call: CallId, module: nn.Module, leaves: list[Any]) -> SeenCall:
        inputs = tensors_among(leaves)
        hidden = Snapshot(_objects_among(leaves)).tensors
        with self.marker.pause([*inputs, *hidden]) as start:
            tokens = [*map(self._token, inputs), *(None for _ in hidden)]
            copied = sum(self._block_bytes(b) for b in module.buffers() if b.device == self.marker.device)
            sizes = {key: tensor.untyped_storage().nbytes() for key, tensor in self._held_by(module).items()}
            return SeenCall(call, start, nodes_made(), tokens, copied, sizes)

    def _held_by(self, module: nn.Module) -> dict[Any, torch.Tensor]:
        tensors = filter(is_plain, _state_of(module, [])[1])
        return {storage_key(tensor): tensor for tensor in tensors if tensor.device == self.marker.device}

    def _block_bytes(self, tensor: torch.Tensor) -> int:
        grain = 512 if tensor.is_cuda else 1
        return -(-tensor.numel() * tensor.element_size() // grain) * grain

    def _token(self, tensor: torch.Tensor) -> int:
        version, token = self._tokens.get(tensor, (None, 0))
        if version != version_of(tensor):
            token = self._new_token()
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
