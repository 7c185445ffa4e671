"""Tells a batch that is far larger than the others, and puts it into words."""

from collections.abc import Iterable, Sequence, Sized
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class LargeBatch(NamedTuple):
    """The shape of a batch's largest tensor, and that of the median batch's."""

    shape: Shape
    median: Shape

    @property
    def ratio(self) -> float:
        return prod(self.shape) / max(prod(self.median), 1)

    @property
    def _leading(self) -> Shape:
        """The dimensions up to the last one that differs from the median's."""
        if len(self.shape) != len(self.median):
            return self.shape
        differing = [at for at, size in enumerate(self.shape) if size != self.median[at]]
        return self.shape[: max(differing, default=0) + 1]

    @property
    def size(self) -> str:
        """Such as "this batch is 4 x 2,700, 20 times the median"."""
        sizes = " x ".join(f"{size:,}" for size in self._leading) + " rows" * (len(self._leading) == 1)
        times = f"{self.ratio:,.0f}" if self.ratio >= 10 else f"{self.ratio:.2g}"
        return f"this batch is {sizes}, {times} times the median"

    @property
    def shapes(self) -> str:
        return f"The batch's shape is {list(self.shape)}, and the median's {list(self.median)}."

    @property
    def advice(self) -> str:
        if len(self._leading) == 1:
            return "Cap the number of rows in a batch: split the large batches, or leave them out."
        return (
            "Cap the size of a sample: truncate or crop the largest, or leave them out. Or bucket samples by "
            "size, with fewer of the large ones in a batch."
        )


def median_shape(shapes: Sequence[Shape]) -> Shape:
    return sorted(shapes, key=prod)[(len(shapes) - 1) // 2]


class TracedShapes(NamedTuple):
    """A trace's largest input, which stands for a batch that is not handed over, and its first result."""

    input: Shape | None = None
    result: Shape | None = None

    @classmethod
    def of(cls, storages: Iterable[Any]) -> "TracedShapes":
        shaped = [row for row in storages if isinstance(row.tensor_shape, Sized)]
        inputs = (row for row in shaped if row.category == "input")
        results = (row for row in shaped if row.category == "activation" and len(row.tensor_shape))
        largest = max(inputs, key=attrgetter("size_bytes"), default=None)
        first = min(results, key=attrgetter("born_moment"), default=None)
        return cls(*(row and tuple(map(int, row.tensor_shape)) for row in (largest, first)))

    def batch(self, usual: "TracedShapes") -> Shape | None:
        """The input's shape. A step that the recorder took for a repeat has none, but its result may tell."""
        if self.input or not (self.result and usual.input and usual.result):
            return self.input
        if len(self.result) != len(usual.result):
            return None
        changed = {at: size for at, size in enumerate(self.result) if size != usual.result[at]}
        if any(usual.input[at : at + 1] != usual.result[at : at + 1] for at in changed):
            return None
        return tuple(changed.get(at, size) for at, size in enumerate(usual.input))
