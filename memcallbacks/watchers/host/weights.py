"""About how many bytes Python's objects hold, without running any code of theirs."""

import gc
import sys
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from memcallbacks.capture.objects import attributes_of, is_a, is_built_in, name_of
from memcallbacks.capture.tensors.scan import owned
from memcallbacks.capture.tensors.storages import parts_of

_SHARED = (type, ModuleType, FunctionType, CodeType)  # they lead to everything
_REACH = 60_000  # objects, for all samples together; a figure with one plot has about 10,000
_base_of = vars(np.ndarray)["base"].__get__


class Scale:
    """Weighs objects with all that they lead to, and counts the objects that it has visited."""

    def __init__(self, *, with_tensors: bool = False) -> None:
        self.work = 0
        self._with_tensors = with_tensors

    def mean_bytes(self, samples: list[Any]) -> int:
        """Of two or more like objects. The first is left out, as it takes what they all share."""
        seen, reach = set(map(id, samples)), _REACH // len(samples)
        sizes = [sum(map(self._own_bytes, _parts(each, seen, reach))) for each in samples]
        self.work += len(seen)
        return sum(sizes[1:]) // len(sizes[1:])

    def _own_bytes(self, value: Any) -> int:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            return np.ndarray.__sizeof__(value)
        if is_built_in(kind):
            return sys.getsizeof(value, 0)
        if self._with_tensors and issubclass(kind, torch.Tensor):
            parts = (part for tensor in owned([value]) for part in parts_of(tensor))
            return sum(part.size for part in parts if part.owner.device.type == "cpu")
        if name_of(kind) == "RendererAgg":  # a figure's pixels are in C++
            sides = [side for name, side in attributes_of(value) if name in ("width", "height")]
            return 4 * int(np.prod([side for side in sides if is_a(side, int | float)]))
        return object.__sizeof__(value)


def _parts(first: Any, seen: set[int], reach: int) -> list[Any]:
    parts, kind = [first], type(first)
    for part in parts:  # the list grows under the loop
        if len(parts) >= reach:
            break
        for each in islice(_referents(part, reach), reach - len(parts)):
            is_sibling = type(each) is kind and not is_built_in(kind)
            if id(each) not in seen and not is_sibling and not is_a(each, _SHARED):
                seen.add(id(each))
                parts.append(each)
    return parts


def _referents(value: Any, most: int) -> list[Any]:
    if is_a(value, np.ndarray):
        return [_base_of(value)]
    # To list a data set's items would copy the pages that forked workers share.
    kind = type(value)
    if (kind is list or kind is tuple or kind is dict) and len(value) > most:
        return list(islice(value.values() if kind is dict else value, most))
    return gc.get_referents(value)
