"""A step's peak at any batch size, from traced steps at two."""

from bisect import bisect_right
from collections import Counter

import numpy as np
import pandas as pd

from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.errors import UsageError, warn
from memcallbacks.planning.search.slack import REDUCTION, coarseness, largest_blocks, reduction_scratch

_DEVICE_STEP = ["global_rank", "device", "step"]
_OP = ["global_rank", "device", "label"]
_MADE_WITH_THE_MODEL = ("parameter", "buffer")  # before any batch, so their blocks are the same at each size
_OF_FIXED_SIZE = (*_MADE_WITH_THE_MODEL, "gradient", "optimizer")
_HIGHER = 1.01


class PeakCurve:
    """Each op's requested bytes as a line in the batch size, with a bound on a GPU's slack above it."""

    def __init__(
        self, small: int, small_steps: list[TracedStep], large: int, large_steps: list[TracedStep]
    ) -> None:
        smaller, larger = _telling(small_steps), _telling(large_steps)
        rows = _op_rows(larger)
        at_large = rows.groupby(_OP)["requested"].transform("max")
        at_small = rows[_OP].merge(_op_rows(smaller).groupby(_OP, as_index=False).max(), how="left")[
            "requested"
        ]
        self._in_both = at_small.notna().to_numpy()
        if len(rows[self._in_both].drop_duplicates(_OP)) < len(rows.drop_duplicates(_OP)) / 2:
            raise UsageError(
                f"The runs at batch sizes {small} and {large} ran other operators. Track the same model."
            )
        self._large, self._steps = large, larger
        self._at_large = at_large.to_numpy(float)[self._in_both]
        self._per_sample = np.maximum(self._at_large - at_small.dropna().to_numpy(), 0) / (large - small)
        if not self._per_sample.any():
            raise UsageError(f"The run at batch size {large} took no more memory than the one at {small}.")
        if any(step.lacks_requests for step in (*smaller, *larger)):
            warn(
                "a run lacks the sizes that were asked of the allocator, so its rounding is taken to grow "
                "with the batch, and the answer may be far off. Track new runs with trace='all'."
            )

    def at(self, size: int) -> int:
        slack = np.concatenate([step.slack(size / self._large) for step in self._steps])[self._in_both]
        return round((self._at_large + self._per_sample * (size - self._large) + slack).max())

    def largest_within(self, budget_bytes: int) -> int:
        """The largest batch size whose peak is no higher, or 0."""
        too_large = self._large + int(budget_bytes / self._per_sample.max()) + 1
        return bisect_right(range(1, too_large), budget_bytes, key=self.at)


def first_optimizer_state(storages: pd.DataFrame) -> pd.Series:
    """Which storages are optimizer state that its step made anew. Every later step has it from the start."""
    is_state = storages["category"] == "optimizer"
    was_there = (is_state & storages["born_op"].isna()).groupby([storages[key] for key in _DEVICE_STEP])
    return is_state & storages["freed_op"].isna() & ~was_there.transform("any")


def _telling(steps: list[TracedStep]) -> list["_Blocks"]:
    """A step that was chosen after it had ended lacks its requests, so it counts only if it is the higher."""
    pairs = [(step, _Blocks(step)) for step in steps]
    known: Counter[tuple[int, str]] = Counter()
    for step, blocks in pairs:
        known |= {(step.global_rank, step.device): 0 if blocks.lacks_requests else step.peak_bytes}
    return [
        blocks
        for step, blocks in pairs
        if not blocks.lacks_requests or step.peak_bytes > _HIGHER * known[step.global_rank, step.device]
    ]


def _op_rows(steps: list["_Blocks"]) -> pd.DataFrame:
    return pd.concat([step.op_rows for step in steps], ignore_index=True)


class _Blocks:
    """The blocks of one traced step on one device, as they would be in a step that is not the first."""

    def __init__(self, step: TracedStep) -> None:
        ops, storages = step.ops, step.storages
        size, born = (storages[name].to_numpy(np.int64) for name in ("size_bytes", "born_moment"))
        self._rounds = step.device != "cpu"
        self.lacks_requests = self._rounds and storages["requested_bytes"][born > 0].isna().any()

        self._ends = ops["moment"].to_numpy(np.int64)
        self._born = np.where(first_optimizer_state(storages), 0, born)
        self._freed = storages["freed_moment"].fillna(self._ends.max(initial=0) + 1).to_numpy(np.int64)
        self._moments = max(self._freed.max(initial=0), self._ends.max(initial=0)) + 1

        requested = storages["requested_bytes"].fillna(storages["size_bytes"]).to_numpy(np.int64)
        is_scratch = _in_reduction(storages) & (storages["category"] == "workspace").to_numpy(bool)
        self._requested = np.where(is_scratch, 0, requested)
        self._coarseness = coarseness(requested, size)
        self._seen_slack = size - requested
        self._stays = storages["category"].isin(_MADE_WITH_THE_MODEL).to_numpy(bool)
        self._grows = ~storages["category"].isin(_OF_FIXED_SIZE).to_numpy(bool)
        self._reduced = self._reduced_elements(ops, storages)

        identified = self._levels(size, born)[ops["peak_moment"].to_numpy(np.int64)]
        unidentified = ops["peak_bytes"].to_numpy(float, na_value=np.nan) - identified
        self.op_rows = ops[_OP].assign(requested=unidentified + self._op_peaks(self._requested))

    def slack(self, scale: float) -> np.ndarray:
        """For each op, the most that it takes above its requests, in a batch that many times as large."""
        if not self._rounds:
            return np.zeros(len(self._ends))
        requested = np.where(self._grows, self._requested * max(scale, 1), self._requested)
        most = largest_blocks(requested * self._coarseness) - requested
        rounding = self._op_peaks(np.where(self._stays, self._seen_slack, most))
        return rounding + reduction_scratch(self._reduced * scale)

    def _reduced_elements(self, ops: pd.DataFrame, storages: pd.DataFrame) -> np.ndarray:
        """For each op that is a reduction, the most elements that it can read: a whole gradient in flight."""
        flows = self._grows & storages["phase"].isin(["backward"]).to_numpy(bool)
        elements = (self._requested / np.where(storages["dtype"].isin(["float32"]), 4, 2))[flows]
        born, freed = self._born[flows], self._freed[flows]
        reduced = np.zeros(len(ops))
        for op in np.flatnonzero(_in_reduction(ops)):
            reduced[op] = elements[(born <= self._ends[op]) & (freed > self._ends[op])].max(initial=0)
        return reduced

    def _levels(self, sizes: np.ndarray, born: np.ndarray) -> np.ndarray:
        """At each moment, the sum of the sizes of the blocks that are alive."""
        made, gone = (np.bincount(moments, sizes, self._moments) for moments in (born, self._freed))
        return np.cumsum(made - gone)

    def _op_peaks(self, sizes: np.ndarray) -> np.ndarray:
        """The highest such sum during each op, which begins where the one before it ended."""
        levels = self._levels(sizes, self._born)
        return np.maximum(np.maximum.reduceat(levels, np.append(0, self._ends))[:-1], levels[self._ends])


def _in_reduction(rows: pd.DataFrame) -> np.ndarray:
    """Which ops are reductions in CUDA's backward pass, or which storages were born in one."""
    found = (
        rows["op"].isin([REDUCTION])
        & rows["phase"].isin(["backward"])
        & rows["device"].str.startswith("cuda")
    )
    return found.to_numpy(bool)
