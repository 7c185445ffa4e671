"""Turns columns into curves that a plot or a page can draw."""

from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd


def stretches(values: Any) -> list[tuple[Any, int, int]]:
    """Each run of equal values, with its first position and the one after its last."""
    found, start = [], 0
    for value, run in groupby(values):
        end = start + sum(1 for _ in run)
        found.append((value, start, end))
        start = end
    return found


def floats(column: pd.Series) -> np.ndarray:
    """A column as an array, with NaN for unknown, which plots leave as a gap."""
    return column.to_numpy(dtype=float, na_value=np.nan)


def thinned(most: int, *series: np.ndarray) -> np.ndarray:
    """At most `most` positions: both ends, and each series' highest and lowest in every stretch."""
    length = len(series[0])
    if length <= most:
        return np.arange(length)
    width = -(-length // max((most - 2) // (2 * len(series)), 1))
    starts = np.arange(0, length, width)
    kept = [np.array([0, length - 1])]
    for values in series:
        rows = np.pad(values.astype(float), (0, -length % width), constant_values=np.nan).reshape(-1, width)
        kept.append(starts + np.nan_to_num(rows, nan=-np.inf).argmax(axis=1))
        kept.append(starts + np.nan_to_num(rows, nan=np.inf).argmin(axis=1))
    return np.unique(np.concatenate(kept))
