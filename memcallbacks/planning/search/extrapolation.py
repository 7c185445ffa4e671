"""The step at a batch size that was never run, from two that were: each block grows in a straight line."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from memcallbacks.errors import PlanError
from memcallbacks.planning.search.slack import coarseness, largest_blocks, reduction_scratch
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
    at_small, at_large = _linear_sizes(small), _linear_sizes(large)
    earlier, size = _by_lifetime(small, at_small), at_large.copy()
    for lifetime, blocks in _by_lifetime(large, at_large).items():
        now, before = at_large[blocks], at_small[earlier.get(lifetime, [])]
        if len(before) != len(now):
            # A kernel took another path. Unless a block is seen to stay the same, assume that it scales.
            before = np.where(np.isin(now, before), now, now * small_size / large_size)
        size[blocks] = now + np.ceil(np.maximum(now - before, 0) * reach)
    # Python and the optimizer take as long for any batch, so time too follows a line through both.
    growth = np.clip(1 + reach * (1 - _times(small) / _times(large)), 1, wanted_size / large_size)
    slower = np.where(np.arange(len(size)) <= large.forward_end, *growth)
    seconds = np.cumsum(slower * np.diff(large.seconds, prepend=0))
    step = replace(large, size=size, seconds=seconds, watched_seconds=slower * large.watched_seconds)
    if large.requested is not None:
        step.requested, step.scratch = size, _scratch(step, grows=size > at_large)
        step.size = largest_blocks(size * coarseness(large.requested, large.size))
    return step


def _times(step: StepProfile) -> np.ndarray:
    """The seconds of the forward pass, and of the rest."""
    return np.diff(step.seconds[[step.forward_end, -1]], prepend=0)


def _linear_sizes(step: StepProfile) -> np.ndarray:
    """The sizes without the allocator's rounding and the scratch of sums, which are bounded instead."""
    sizes = (step.size if step.requested is None else step.requested).copy()
    sizes[[block for reduction in step.reductions for block in reduction.scratch]] = 0
    return sizes


def _scratch(step: StepProfile, grows: np.ndarray) -> np.ndarray:
    """The most that each sum takes, were its input the largest gradient in flight, in half precision."""
    flowing = step.forward_end + np.flatnonzero(grows[step.forward_end :])
    elements = np.zeros(len(step.size))
    for tick, _ in step.reductions:
        elements[tick] = (
            step.size[flowing[(flowing < tick) & (step.freed[flowing] > tick)]].max(initial=0) / 2
        )
    return reduction_scratch(elements)


def _by_lifetime(step: StepProfile, sizes: np.ndarray) -> dict[tuple[int, int], list[int]]:
    """Blocks by the marks that they are born and die between, which do not depend on the batch size."""
    blocks = np.flatnonzero(sizes)
    born, freed_at = np.searchsorted(step.marks, (blocks, step.freed[blocks])).tolist()
    groups = defaultdict(list)
    for block, *lifetime in zip(blocks.tolist(), born, freed_at, strict=True):
        groups[lifetime[0], lifetime[1]].append(block)
    return groups
