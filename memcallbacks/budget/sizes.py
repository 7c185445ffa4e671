"""How large a batch is, and how much more memory it can need than another."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from memcallbacks.capture.objects import attributes_of, is_a
from memcallbacks.capture.tensors.nests import key_text

_MAX_DEPTH, _MAX_ITEMS = 5, 10_000

# By place in the batch: the number of elements there, the number of tensors, and their largest dimensions.
Size = dict[str, list[int]]


def size_of(batch: Any) -> Size:
    shapes = defaultdict(list)
    for place, shape in _shapes(batch, "", _MAX_DEPTH):
        shapes[f"{place}/{len(shape)}"].append(shape)
    return {
        place: [sum(map(math.prod, found)), len(found), *map(max, zip(*found, strict=True))]
        for place, found in shapes.items()
    }


def _shapes(value: Any, place: str, depth: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    if is_a(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            parts = value.unbind() if value.is_nested else [value]
            shapes = [(place, tuple(part.shape)) for part in parts]
            # With padding, Hugging Face's models build a mask, and may take another attention kernel.
            if place.endswith("attention_mask'") and not value.all():
                shapes.append((f"{place} with padding", ()))
        yield from shapes
    elif is_a(value, np.ndarray):
        yield place, value.shape
    elif depth and is_a(value, list | tuple):
        # A detector's batch has a list of images, whose order does not matter.
        for index, item in enumerate(value[:_MAX_ITEMS]):
            yield from _shapes(item, f"{place}/{'*' if place else index}", depth - 1)
    elif depth and not is_a(value, str | bytes | int | float | type | torch.nn.Module):
        for key, item in dict.items(value) if is_a(value, dict) else attributes_of(value):
            yield from _shapes(item, f"{place}/{key_text(key)}", depth - 1)


def growth(size: Size, planned: Size) -> float:
    """The most by which a step's memory can grow from one batch to another. Attention grows as a square."""
    most = 1.0
    for place, numbers in size.items():
        if place not in planned:
            return math.inf
        elements, *others = (
            max(new / max(old, 1), 1) for new, old in zip(numbers, planned[place], strict=True)
        )
        most = max(most, elements, math.prod(others))
    return most**2


def text_of(size: Size) -> str:
    """A batch by the shape of its largest tensor."""
    _, _, *shape = max(size.values(), default=[0, 0])
    return f"a batch of {shape}" if shape else "the batch"
