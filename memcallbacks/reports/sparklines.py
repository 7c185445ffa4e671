"""Draws a curve with characters."""

import numpy as np

BLOCKS, ASCII = " ▁▂▃▄▅▆▇█", " _.-=+*%#"


def bars(values: np.ndarray, low: float, high: float, height: int, marks: str) -> list[str]:
    """A bar for each value, as lines from the top down. `low` gets the least mark, and NaN gets none."""
    per_line = len(marks) - 1
    shares = (values - low) / (high - low) if high > low else values * 0
    # Rounded up, so that whatever rises above `low` shows.
    sizes = np.nan_to_num(1 + np.ceil(shares * (height * per_line - 1))).astype(int)
    lines = (np.clip(sizes - line * per_line, 0, per_line) for line in reversed(range(height)))
    return ["".join(marks[size] for size in line) for line in lines]
