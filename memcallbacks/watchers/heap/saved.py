"""What an autograd graph has saved for backward, read without unpacking it, which would run its hooks."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

from memcallbacks.capture.objects import attributes_of, is_a, namespace_of

_CUSTOM: Any = torch._C._FunctionBase
_LEAF: Any = vars(torch._C._functions)["AccumulateGrad"]
_SAVED: Any = torch._C._autograd.SavedTensor
CAN_READ = hasattr(_SAVED, "data")  # older torch can only unpack


def parents_of(node: Any) -> list[Any]:
    with suppress(RuntimeError):  # the node of a custom function may be gone
        return [parent for parent, _ in _fields(node)[0](node) if parent is not None]
    return []


def saved_by(node: Any) -> list[Any]:
    """Its tensors, or what a hook has packed them into; and the attributes of a custom function's `ctx`."""
    found = [value for _, value in attributes_of(node)] if is_a(node, _CUSTOM) else []
    if type(node) is _LEAF:
        found.append(node.variable)
    for read in _fields(node)[1:] if CAN_READ else ():
        with suppress(RuntimeError):  # backward has freed them
            saved = read(node)
            for each in saved if type(saved) is tuple else [saved]:
                found += [each.data, each.unpack_hook] if is_a(each, _SAVED) else []
    return found


def _fields(node: Any) -> list[Any]:
    kind: Any = type(node)
    return _readers(_CUSTOM if issubclass(kind, _CUSTOM) else kind)


@lru_cache(maxsize=1024)
def _readers(kind: type) -> list[Any]:
    """Those of a node's parents, and then of each thing that it saves."""
    fields = namespace_of(kind)
    saved = (name for name in fields if name.startswith("_raw_saved_"))
    return [fields[name].__get__ for name in ("next_functions", *saved)]
