"""Cuts a sequence into stages so that the highest stage is lowest."""

import numpy as np


def best_partition(peaks: np.ndarray, n_stages: int) -> list[int]:
    """The borders of the stages, from 0 to n. `peaks[i, j]` is that of items i to j - 1, or infinite."""
    best, starts = peaks[0], []
    for _ in range(n_stages - 1):
        highest = np.maximum(best[:, None], peaks)
        starts.append(highest.argmin(axis=0))
        best = highest.min(axis=0)
    borders = [len(peaks) - 1]
    for start in reversed(starts):
        borders.append(int(start[borders[-1]]))
    return [0, *reversed(borders)]
