"""A checkpoint plan in words, and its frontier of peak against time as a plot."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from memcallbacks.units import GIB, MIB, format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from memcallbacks.planner import Plan

_MAX_LINES = 20


def describe_plan(plan: "Plan", refusals: Mapping[str, str]) -> str:
    saving = 1 - plan.predicted_peak_bytes / plan.baseline_peak_bytes
    budget = "for the lowest peak" if plan.budget_bytes is None else f"for {format_bytes(plan.budget_bytes)}"
    lines = [
        f"Checkpoint plan at {plan.level} level, {budget}",
        f"  baseline peak   {format_bytes(plan.baseline_peak_bytes)}",
        f"  predicted peak  {format_bytes(plan.predicted_peak_bytes)} ({saving:.0%} less)",
        f"  extra time      {plan.predicted_extra_time_s * 1000:.1f} ms a step "
        f"({plan.predicted_extra_time_fraction:.0%} more)",
    ]
    if plan.estimated:
        lines.append("  These are estimated from smaller batches.")
    if plan.approximate:
        lines.append("  The search was capped, so it is approximate: a somewhat better plan may exist.")
    if plan.recomputed:
        lines += ["Recomputes:", *_listed(plan.recomputed, "; plan.recomputed lists all")]
    elif plan.budget_bytes is None:
        lines.append(f"Recomputes nothing: no span at {plan.level} level lowers the peak.")
    else:
        lines.append("Recomputes nothing: the step fits as it is.")
    if refusals:
        lines += [
            "Cannot be recomputed:",
            *_listed([f"{name}: {reason}" for name, reason in refusals.items()]),
        ]
    return "\n".join(lines)


def _listed(items: list[str], hint: str = "") -> list[str]:
    more = [f"  ... and {len(items) - _MAX_LINES} more{hint}"] if len(items) > _MAX_LINES else []
    # Module names are the user's text, and must not drive the terminal.
    return [f"  {item if item.isprintable() else repr(item)}" for item in items[:_MAX_LINES]] + more


def plot_frontier(frontier: pd.DataFrame, budget_bytes: int | None, ax: "Axes | None" = None) -> "Figure":
    from matplotlib.ticker import PercentFormatter

    from memcallbacks.reports.plots.canvas import panels

    axes: Any = ax or panels(1)[0]
    unit, unit_name = (GIB, "GiB") if frontier["peak_bytes"].max() >= 2 * GIB else (MIB, "MiB")
    peaks, extra = frontier["peak_bytes"].astype(float) / unit, frontier["extra_time_fraction"]
    chosen = frontier["chosen"]
    # A budget between two plans gets the lower one, hence the steps.
    axes.step(peaks, extra, where="post", label="cheapest plan for each peak")
    axes.plot(peaks.iloc[-1], extra.iloc[-1], "s", color="0.3", label="no recomputation")
    axes.plot(peaks[chosen], extra[chosen], "o", color="C3", label="this plan")
    if budget_bytes is not None and budget_bytes <= 1.5 * frontier["peak_bytes"].max():
        axes.axvline(budget_bytes / unit, color="C3", linestyle="--", linewidth=1, label="budget")
    axes.set(
        xlabel=f"Predicted peak ({unit_name})", ylabel="Extra time per step", title="Memory against time"
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0 if extra.max() > 0.1 else None))
    axes.grid(alpha=0.3)
    axes.legend()
    return axes.figure
