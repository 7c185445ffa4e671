"""The tables of one traced step, as every report shows them."""

import pandas as pd

from memcallbacks.analysis.modules import modules
from memcallbacks.analysis.ops import ops
from memcallbacks.analysis.tensors import breakdown
from memcallbacks.analysis.traced_step import TracedStep


def op_levels(step: TracedStep) -> pd.DataFrame:
    """The ops with each category's level, and `spike_bytes`: the peak if it rose, else the level after."""
    table = ops([step], categories=True)
    after = table["allocated_bytes"]
    rose = table["peak_bytes"] > after.shift(fill_value=step.start_bytes)
    return table.assign(spike_bytes=table["peak_bytes"].where(rose, after))


def largest_categories(step: TracedStep) -> pd.DataFrame:
    """The categories that hold anything at the peak, largest first."""
    return breakdown(step).query("size_bytes > 0").sort_values("size_bytes", ascending=False, kind="stable")


def known_modules(step: TracedStep) -> pd.DataFrame:
    """The table of modules. It is empty if the trace knows of no model, as unknown sizes would read as 0."""
    table = modules([step])
    return table if len(table) > 1 or table["parameter_bytes"].any() else table.head(0)


def quantity(step: TracedStep) -> str:
    """What an axis calls the step's sizes."""
    return "Requested" if step.run.sizes_are_requested else "Memory"
