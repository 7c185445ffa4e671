"""What each op on one device did to its level."""

from typing import NamedTuple

import numpy as np


class OpBytes(NamedTuple):
    """The columns of `ops` that follow from the device's events."""

    alloc_bytes: np.ndarray
    freed_bytes: np.ndarray
    delta_bytes: np.ndarray
    workspace_bytes: np.ndarray
    peak_bytes: np.ndarray
    allocated_bytes: np.ndarray
    moment: np.ndarray
    peak_moment: np.ndarray


def op_bytes(
    op_count: int, owners: np.ndarray, sizes: np.ndarray, is_workspace: np.ndarray, levels: np.ndarray
) -> OpBytes:
    """Each event has its op's position, a signed size, and whether that op both made and freed the block.

    `levels` has the start's, and then the one after each event.
    """

    def by_op(combine: np.ufunc, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
        combined = np.zeros(op_count, np.int64)
        combine.at(combined, positions, values)
        return combined

    lasting = np.where(is_workspace, 0, sizes)
    alloc, freed = by_op(np.add, owners, lasting.clip(min=0)), by_op(np.add, owners, (-lasting).clip(min=0))
    # An op gives back all its workspace, so one running sum serves all ops.
    order = np.argsort(owners, kind="stable")
    workspace = by_op(np.maximum, owners[order], np.cumsum((sizes - lasting)[order]))

    # An op's stretch runs from the end of the one before, over other threads' events too.
    moments = np.arange(1, len(levels))
    ends = np.maximum.accumulate(by_op(np.maximum, owners, moments))
    starts, stretches = np.append(0, ends)[:-1], np.searchsorted(ends, moments)
    peak = np.maximum(levels[starts], by_op(np.maximum, stretches, levels[1:]))
    peak_moment, is_peak = np.where(levels[starts] == peak, starts, ends), levels[1:] == peak[stretches]
    np.minimum.at(peak_moment, stretches[is_peak], moments[is_peak])
    return OpBytes(alloc, freed, alloc - freed, workspace, peak, levels[ends], ends, peak_moment)
