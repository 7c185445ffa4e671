"""Draws a curve with characters."""

import numpy as np

BLOCKS, ASCII = " ▁▂▃▄▅▆▇█", " _.-=+*%#"
_LEAST_SPAN = 0.02  # of the highest value, so that the jitter of a flat curve stays low


def bars(values: np.ndarray, height: int, marks: str) -> list[str]:
    """A bar for each value, as lines from the top down. The lowest gets the least mark, and NaN none."""
    per_line = len(marks) - 1
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    shares = (values - low) / max(high - low, _LEAST_SPAN * high, 1)
    # Rounded up, so that whatever rises above the lowest shows.
    sizes = np.nan_to_num(1 + np.ceil(shares * (height * per_line - 1))).astype(int)
    lines = (np.clip(sizes - line * per_line, 0, per_line) for line in reversed(range(height)))
    return ["".join(marks[size] for size in line) for line in lines]
