"""The step at a batch size that was never run, from two that were: each block grows in a straight line."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from memcallbacks.errors import PlanError
from memcallbacks.planning.search.step import StepProfile


def extrapolate(small: StepProfile, large: StepProfile, sizes: tuple[int, int, int]) -> StepProfile:
    """`sizes` are those of the small batch, the large one and the one wanted, in any one unit."""
    if len(small.marks) != len(large.marks) or len(small.saves) != len(large.saves):
        raise PlanError(
            "The two probe_batches take different paths through the model, so nothing follows from them. "
            "Give batches that differ only in size, and avoid a size of 1."
        )
    small_size, large_size, wanted_size = sizes
    reach = (wanted_size - large_size) / (large_size - small_size)
    earlier, size = _by_lifetime(small), large.size.copy()
    for lifetime, blocks in _by_lifetime(large).items():
        now, before = large.size[blocks], small.size[earlier.get(lifetime, [])]
        if len(before) != len(now):
            # A kernel took another path. Unless a block is seen to stay the same, assume that it scales.
            before = np.where(np.isin(now, before), now, now * small_size / large_size)
        size[blocks] = now + np.ceil(np.maximum(now - before, 0) * reach)
    return replace(large, size=size, seconds=large.seconds * (wanted_size / large_size))


def _by_lifetime(step: StepProfile) -> dict[tuple[int, int], list[int]]:
    """Blocks by the marks that they are born and die between, which do not depend on the batch size."""
    blocks = np.flatnonzero(step.size)
    born, freed_at = np.searchsorted(step.marks, (blocks, step.freed[blocks])).tolist()
    groups = defaultdict(list)
    for block, *lifetime in zip(blocks.tolist(), born, freed_at, strict=True):
        groups[lifetime[0], lifetime[1]].append(block)
    return groups
