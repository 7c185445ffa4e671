"""Finds the tensors in a batch or another nest of containers, by what those store.

No container is asked for its items, since its own code may load data or draw random numbers.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from memcallbacks.capture.objects import attributes_of, bases_of, has_base, is_a, is_built_in, namespace_of

_MAX_DEPTH, _MAX_ITEMS = 4, 1000


def tensors_in(
    value: Any, name: str, depth: int = _MAX_DEPTH, width: int = _MAX_ITEMS
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors, each with the expression that leads to it."""
    if is_a(value, torch.Tensor):
        yield name, value
    elif depth:
        for step, item in list(islice(_items(value), width)):
            yield from tensors_in(item, name + step, depth - 1, width)


def _items(value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return _subscripted(dict.items(value))
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        return _subscripted(enumerate(base.__iter__(value)))
    if is_built_in(kind):
        return ()
    if has_base(kind, "Mapping"):
        stored = (dict.items(each) if is_a(each, dict) else [(n, each)] for n, each in attributes_of(value))
        return _subscripted(pair for pairs in stored for pair in pairs)
    if any("__dataclass_fields__" in namespace_of(base) for base in bases_of(kind)):
        return ((f".{name}", item) for name, item in attributes_of(value))
    return ()


def _subscripted(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    return ((f"[{key_text(key)}]", item) for key, item in pairs)


def key_text(key: Any) -> str:
    """A key as the built-in type that it derives from writes it. Any other key is `...`."""
    if is_a(key, tuple):
        return f"({', '.join(map(key_text, tuple.__iter__(key)))})"
    base: Any = next((base for base in (str, bool, int, float) if is_a(key, base)), None)
    return base.__repr__(key) if base else "..."
