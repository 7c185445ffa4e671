"""Puts back what a step has changed in Python: attributes, lists, counters and meters."""

import sys
from collections import UserDict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Dataset

from memcallbacks.capture.objects import is_a, module_of
from memcallbacks.events.user_code import user_path
from memcallbacks.units import MIB

_MAX_DEPTH, _MAX_ITEMS, _MAX_ARRAY_BYTES = 6, 1000, 16 * MIB
_CONTAINERS = (dict, list, set, deque)


class Contents:
    """What some objects hold now, and what that holds in turn. `found` lists all of it.

    It looks into containers, modules and the user's own objects. A library's objects are left alone, as they
    may have threads of their own, or be broken by a return to half of an earlier state.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        self.found: list[Any] = []
        self._copies: list[tuple[Any, Any]] = []
        seen: set[int] = set()
        queue = deque((each, _MAX_DEPTH, True) for each in owners)
        while queue:
            value, depth, is_owner = queue.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                self.found.append(value)
                depth = _MAX_DEPTH if is_a(value, nn.Module) else depth
                if depth:
                    queue.extend((part, depth - 1, False) for part in self._copy(value, is_owner))

    def _copy(self, value: Any, is_owner: bool) -> list[Any]:
        """Note one object's contents, and return those to look into."""
        parts = [vars(value)] if _is_open(value, is_owner) else []
        if is_a(value, _CONTAINERS):
            self._copies.append((value, items := _items(value)))
            parts += items if len(items) <= _MAX_ITEMS else ()
        elif type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
            self._copies.append((value, value.copy()))
        elif is_a(value, tuple):
            parts += value[:_MAX_ITEMS]
        return parts

    def restore(self) -> None:
        for value, old in self._copies:
            if type(value) is np.ndarray:
                np.copyto(value, old)
            elif list(map(id, _items(value))) != list(map(id, old)):
                value.clear()
                if is_a(value, dict):
                    for key, item in zip(old[::2], old[1::2], strict=True):
                        value[key] = item
                else:
                    (value.update if is_a(value, set) else value.extend)(old)


def _items(container: Any) -> list[Any]:
    return (
        [part for pair in dict.items(container) for part in pair] if is_a(container, dict) else [*container]
    )


def _is_open(value: Any, is_owner: bool) -> bool:
    if not type(value).__dictoffset__ or is_a(value, type | Dataset | DataLoader):
        return False
    if is_owner or is_a(value, nn.Module | SimpleNamespace | UserDict):
        return True
    home = module_of(type(value))
    file = getattr(sys.modules.get(home), "__file__", None)
    return home == "__main__" or bool(file and user_path(file))
