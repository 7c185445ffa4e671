"""Follows the operators of a forward pass, in the same way for the probe and for the recomputer."""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memcallbacks.capture.torch_private import nodes_made
from memcallbacks.planning.recompute.tensors import is_plain

_SEQUENCES = (list, tuple)
_RESHAPES_STORAGE = ("aten::set_", "aten::resize_", "aten::resize_as_")
_READS_ONLY_A_SHAPE = ("aten::empty_like", "aten::new_empty")
_STATISTICS = ("running_mean", "running_var")  # updated in training, though no schema says so


class NodeMode(TorchDispatchMode):
    """Numbers autograd's nodes from 0. A node takes in its saves and the operators up to the next node."""

    def __init__(self) -> None:
        super().__init__()
        self.node = -1
        self._sequence = -1

    def advance(self) -> bool:
        """Count an operator or a save, and say whether it is the first of a node."""
        sequence = nodes_made()
        is_new, self._sequence = sequence != self._sequence, sequence
        self.node += is_new
        return is_new


@cache
def is_view(func: Any) -> bool:
    """Whether an operator needs no replay, as each tensor is rebuilt from its storage and layout."""
    changes_only_layout = torch.Tag.inplace_view in func.tags and name_of(func) not in _RESHAPES_STORAGE
    return func.is_view or changes_only_layout or func.namespace in ("prim", "profiler")


def name_of(func: Any) -> str:
    return func._schema.name


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in an operator's arguments or results, whose only containers are lists and tuples."""
    found = []
    for item in value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(item, _SEQUENCES):
            found += tensors_in(item)
        elif issubclass(type(item), torch.Tensor):
            found.append(item)
    return found


def storage_key(tensor: torch.Tensor) -> weakref.ref[torch.UntypedStorage]:
    """Names a storage without keeping its memory. No later storage can get an equal key."""
    with torch._C.DisableTorchFunction():
        key = weakref.ref(tensor.untyped_storage())
    hash(key)  # which can only be computed while the storage lives
    return key


def storages_of(tensors: Iterable[torch.Tensor]) -> set[object]:
    return {storage_key(tensor) for tensor in tensors if is_plain(tensor)}


class _Schema(NamedTuple):
    """What is the same for every call of an operator."""

    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    statistics: tuple[str, ...]
    replayable: bool
    allocates: bool  # some result is not one of its arguments
    is_random: bool


@cache
def _schema_of(func: Any) -> _Schema:
    name, arguments = name_of(func), func._schema.arguments
    return _Schema(
        name,
        tuple(argument.name for argument in arguments),
        tuple(
            argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
        ),
        tuple(argument.name for argument in arguments if argument.name in _STATISTICS),
        replayable="c10d" not in func.namespace and name not in _RESHAPES_STORAGE,
        allocates=any(not result.alias_info for result in func._schema.returns),
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
    )


class Operation:
    """One call that is about to run."""

    def __init__(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.schema = schema = _schema_of(func)
        self.name = schema.name
        self.inputs = tensors_in((*args, *kwargs.values()))
        self.reads_values = self.name not in _READS_ONLY_A_SHAPE
        self.written: list[torch.Tensor] = []
        if schema.written or schema.statistics:
            named = dict(zip(schema.arguments, args, strict=False)) | kwargs
            written = schema.written + (schema.statistics if named.get("training", True) else ())
            self.written = tensors_in([named.get(name) for name in written])
        self.replayable = (
            schema.replayable
            # A custom autograd function runs with gradients off, and may write through kernels of its own.
            and torch.is_grad_enabled()
            and "out" not in kwargs
            and all(map(is_plain, self.inputs))
        )
