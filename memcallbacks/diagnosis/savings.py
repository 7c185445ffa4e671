"""Advice from the highest traced training step. A saving is the fall in its peak without some blocks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from memcallbacks.analysis.ops import category_levels
from memcallbacks.analysis.selection import highest
from memcallbacks.analysis.traced_step import TracedStep, alive_at, known
from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.series import StepSeries
from memcallbacks.units import MIB, format_bytes

_WORTH_SHARE, _WORTH_BYTES = 0.05, MIB
_WORKSPACE_SHARE = 0.2  # every kernel needs some


class _LevelsByMoment:
    """A traced step's level at each moment, from which a saving follows."""

    def __init__(self, step: TracedStep, storages: pd.DataFrame) -> None:
        self.number, self.peak, self.storages = step.step, step.peak_bytes, storages
        self._moments = int(storages["born_moment"].max()) + 1
        self.levels = self.levels_of(storages)

    def levels_of(self, storages: pd.DataFrame) -> np.ndarray:
        return category_levels(storages, self._moments).sum(axis=1)

    def saving(self, removed: np.ndarray) -> int:
        return int(self.levels.max() - (self.levels - removed).max())

    def is_worth(self, saving: int, share: float = _WORTH_SHARE) -> bool:
        return saving >= max(share * self.peak, _WORTH_BYTES)

    def outcome(self, saving: int) -> str:
        share = saving / self.peak
        return f"the peak of step {self.number} would fall by {format_bytes(saving)} ({share:.0%})"


def savings(series: StepSeries) -> Iterator[Finding]:
    traced = highest(series.traced(series.stages[series.stage]), steady=True)
    if traced and len(storages := traced.storages.dropna(subset=["size_bytes", "born_moment"])):
        step = _LevelsByMoment(traced, storages)
        for advice in (_old_gradients, _workspace, _foreach):
            yield from advice(series, step)


def _old_gradients(series: StepSeries, step: _LevelsByMoment) -> Iterator[Finding]:
    blocks = step.storages
    old = blocks[(blocks["category"] == "gradient") & blocks["born_op"].isna() & blocks["freed_op"].notna()]
    # Those that last into backward are being accumulated into.
    backward = blocks["born_moment"][blocks["phase"] == "backward"]
    old = old[old["freed_moment"] < backward.quantile(0.1)] if len(backward) else old[:0]
    if step.is_worth(saving := step.saving(step.levels_of(old))):
        yield series.finding(
            "old_gradients",
            "info",
            f"The last step's gradients ({format_bytes(old['size_bytes'].sum())}) are alive during forward. "
            f"Without them {step.outcome(saving)}.",
            "Call `optimizer.zero_grad()` right after `optimizer.step()`; in Lightning, in `optimizer_step`.",
            saving,
            step=step.number,
        )


def _workspace(series: StepSeries, step: _LevelsByMoment) -> Iterator[Finding]:
    blocks, moment = step.storages, int(step.levels.argmax())
    spaces = blocks[(blocks["category"] == "workspace") & (blocks["phase"] != "optimizer")]
    spaces = spaces.dropna(subset="freed_moment")  # those of cuBLAS stay, and cannot be saved
    at_peak = alive_at(spaces, moment)
    if at_peak.empty:
        return
    op, module, source = map(known, at_peak.iloc[0][["op", "module", "source"]])
    if step.is_worth(saving := step.saving(step.levels_of(spaces[spaces["op"] == op])), _WORKSPACE_SHARE):
        fix = "Run it on a part of the batch at a time"
        yield series.finding(
            "workspace",
            "info",
            f"At the peak, {op}{f' of {module}' if module else ''} holds "
            f"{format_bytes(at_peak['size_bytes'].sum())} of workspace. "
            f"Without this operator's workspaces {step.outcome(saving)}.",
            f"{fix}, or try a channels-last memory format." if "conv" in (op or "") else f"{fix}.",
            saving,
            source=source,
            step=step.number,
        )


def _foreach(series: StepSeries, step: _LevelsByMoment) -> Iterator[Finding]:
    blocks = step.storages
    made = blocks[blocks["op"].fillna("").str.startswith("aten::_foreach") & (blocks["phase"] == "optimizer")]
    passing = made[made["freed_op"].notna()]
    if passing.empty:
        return
    levels = step.levels_of(passing)
    # One parameter at a time, the optimizer still holds two temporaries of that parameter's size.
    if step.is_worth(saving := step.saving(np.maximum(levels - 2 * int(passing["size_bytes"].max()), 0))):
        yield series.finding(
            "foreach",
            "info",
            f"The optimizer updates all parameters at once, with {format_bytes(levels.max())} of "
            f"temporaries. Updating one at a time, {step.outcome(saving)}.",
            "Pass `fused=True` to the optimizer if it takes that, else `foreach=False`.",
            saving,
            source=known(passing["source"].iloc[0]),
            step=step.number,
        )
