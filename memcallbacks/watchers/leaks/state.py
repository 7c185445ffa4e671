"""Follows the size of the models' own state, which unfreezing and lazy modules add to."""

from collections import Counter

from memcallbacks.capture.tensors.storages import parts_of
from memcallbacks.capture.torch_private import device_name
from memcallbacks.store.notes import Growth
from memcallbacks.units import KIB
from memcallbacks.watchers.base import Fit
from memcallbacks.watchers.leaks.walk import VariableSize

_FREE_WORK, _WORK_PER_STEP = 100_000, 2  # in tensors


class ModelState:
    """Notes each new high of the parameters, gradients and optimizer state. A buffer may be a leak."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._highs: Counter[str] = Counter()
        self._of_optimizers: dict[int, int] = {}  # the sizes of storages, by their ids
        self._work = 0

    @property
    def size(self) -> int:
        return self._highs.total()

    def measure(self, step: int, steps_so_far: int) -> None:
        if self._work > _FREE_WORK + _WORK_PER_STEP * steps_so_far:
            return
        named = (each for each in self._fit.tracked.named_tensors() if each.category != "buffer")
        parts = [(each.category, part) for each in named for part in parts_of(each.tensor)]
        blocks = {(device_name(part.owner.device), part.address): part.size for _, part in parts}
        self._of_optimizers = {id(part.owner): part.size for kind, part in parts if kind == "optimizer"}
        self._work += len(parts)
        sizes: Counter[str] = Counter()
        for (device, _), size in blocks.items():
            sizes[device] += size
        for device, size in sizes.items():
            if size >= self._highs[device] + 16 * KIB:
                self._highs[device] = size
                self._fit.writer.note(
                    Growth(
                        form="state", fit=self._fit.number, first_step=step, device=device, tensor_bytes=size
                    )
                )

    def includes(self, held: VariableSize) -> bool:
        """Whether a container is an optimizer's state, as fastai's keeps it."""
        begins_so = held.oldest is not None and id(held.oldest()) in self._of_optimizers
        return begins_so and held.tensor_bytes <= 2 * sum(self._of_optimizers.values())
