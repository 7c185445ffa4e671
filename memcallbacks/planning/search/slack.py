"""Bounds on what a GPU takes besides tensors. It does not grow in a line, so it is never extrapolated."""

import numpy as np

from memcallbacks.units import MIB

REDUCTION = "aten::sum"  # in backward, it gives the gradient of a bias, or of anything that was broadcast

_GRAIN = 512
_SCRATCH_OF_A_FULL_GRID = 192 * MIB  # 1 MiB for each multiprocessor: an A100 has 108, and an H100 132


def largest_blocks(requested: np.ndarray) -> np.ndarray:
    """The most that the allocator hands out for these requests, whatever its cache holds.

    It rounds up to 512 B. Above 1 MiB, it also leaves a cached block whole if at most 1 MiB would remain.
    """
    rounded = np.ceil(requested / _GRAIN).astype(np.int64) * _GRAIN
    return rounded + MIB * (rounded > MIB)


def coarseness(requested: np.ndarray, sizes: np.ndarray) -> float:
    """The factor by which blocks may exceed that, to judge by these. With the default settings it is 1."""
    excess = (sizes / np.maximum(largest_blocks(requested), 1)).max(initial=1) - 1
    # `roundup_power2_divisions` adds up to a half, a quarter and so on, which these blocks need not reach.
    return 1 + float(2 ** np.ceil(np.log2(excess)) if excess else 0)


def reduction_scratch(elements: np.ndarray) -> np.ndarray:
    """The most scratch that CUDA's sum over the rows of that many elements takes.

    It takes none below about a thousand rows, so small batches may not show it. From there it takes 8 B an
    element until its blocks of threads fill the device, and never less than half a byte.
    """
    return largest_blocks(np.maximum(np.minimum(8 * elements, _SCRATCH_OF_A_FULL_GRID), elements / 2))
