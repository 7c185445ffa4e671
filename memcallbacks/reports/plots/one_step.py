"""Memory across the ops of one traced step."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.errors import UsageError
from memcallbacks.reports import palette
from memcallbacks.reports.curves import floats, stretches, thinned
from memcallbacks.reports.plots import figures
from memcallbacks.reports.step_tables import op_levels, quantity
from memcallbacks.units import format_bytes

Curves = dict[str, np.ndarray]

_OF_CACHE = {"active": ":", "reserved": "--"}
_X_TITLE = "Operators, in the order that they ran"


def plot_step(step: TracedStep, stacked: bool, name_rank: bool, ax: Axes | None) -> Figure:
    x, levels = _levels(step)
    ax, op = ax or figures.panels(1)[0], step.peak_op
    known = [] if stacked else [name for name in _OF_CACHE if not np.isnan(levels[name]).all()]
    same = [name for name in known if np.array_equal(levels[name], levels["allocated"])]
    cached = [name for name in known if name not in same]
    highest = max([step.peak_bytes, *(np.nanmax(levels[name]) for name in cached)])
    unit = figures.size_axis(ax, quantity(step), highest)
    levels = {name: values / unit for name, values in levels.items()}
    ax.set(xlabel=_X_TITLE, xlim=(x[0], x[-1]))

    if stacked:
        _draw_categories(ax, x, levels)
    else:
        label = " = ".join(["allocated", *same])
        colour = palette.LEVELS["allocated_bytes"]
        ax.fill_between(x, levels["allocated"], step="post", lw=0, color=palette.UNDER_CURVE)
        ax.step(x, levels["allocated"], where="post", lw=1.2, color=colour, label=label, zorder=3)
    for name in cached:
        colour = palette.LEVELS[f"{name}_bytes"]
        ax.step(x, levels[name], _OF_CACHE[name], where="post", lw=1.2, color=colour, label=name, zorder=4)
    _draw_spikes(ax, x, levels, palette.CATEGORIES["workspace"] if stacked else palette.LEVELS["peak_bytes"])
    _mark_phases(ax, step)
    place = f"in {figures.literal(op.op, 44)}" if op else "at the start"
    place += f" of {figures.literal(op.module, 32)}" if op and op.module else ""
    figures.mark_peak(ax, _peak_position(step), step.peak_bytes, unit, place)
    rank = f", rank {step.global_rank}" if name_rank else ""
    return figures.finish(ax, f"Step {step.step} on {step.device}{rank}")


def overlay_steps(steps: list[TracedStep], names: list[str], ax: Axes | None) -> Figure:
    ax, peaks = ax or figures.panels(1)[0], [step.peak_bytes for step in steps]
    unit = figures.size_axis(ax, quantity(steps[0]), max(peaks))
    for step, size, name, colour in zip(steps, peaks, names, palette.RUNS, strict=True):
        x, levels = _levels(step)
        label = f"{name}: peak {format_bytes(size)}"
        ax.step(x, levels["spike"] / unit, where="post", lw=1.2, color=colour, label=label)
        ax.plot(_peak_position(step), size / unit, "o", ms=5, color=colour, mec="white", zorder=5)
    ax.set(xlabel=_X_TITLE, xmargin=0)
    return figures.finish(ax, f"Step {steps[0].step} against step {steps[1].step}")


def _edges(step: TracedStep) -> np.ndarray:
    """The edges of the ops along x. Each op reaches from its `op_index` to the next one's."""
    indices = floats(step.ops["op_index"])
    return np.append(indices, indices[-1] + 1)


def _levels(step: TracedStep) -> tuple[np.ndarray, Curves]:
    """The edges and levels to draw. The last level is there twice, for both edges of its op."""
    if step.ops.empty:
        raise UsageError(f"Step {step.step} ran no operator on {step.device}. Plot kind='run' instead.")
    sizes = op_levels(step).filter(regex="_bytes$")
    levels = {name.removesuffix("_bytes"): floats(sizes[name]) for name in sizes.columns}
    kept = thinned(figures.POINTS, levels["allocated"], levels["spike"])
    rows = np.append(kept, kept[-1])
    return _edges(step)[np.append(kept, -1)], {name: values[rows] for name, values in levels.items()}


def _peak_position(step: TracedStep) -> float:
    edges = _edges(step)
    return edges[0] if step.peak_op is None else edges[floats(step.ops["peak_bytes"]).argmax()] + 0.5


def _draw_categories(ax: Axes, x: np.ndarray, levels: Curves) -> None:
    below = np.zeros(len(x))
    for name, colour in palette.CATEGORIES.items():
        band = levels[f"live_{name}"]
        if band.any():
            label = name if band.max() > 0.002 * levels["allocated"].max() else None  # or it cannot be seen
            ax.fill_between(x, below, below + band, step="post", lw=0, color=colour, label=label)
            below = below + band


def _draw_spikes(ax: Axes, x: np.ndarray, levels: Curves, colour: str) -> None:
    low, high = levels["allocated"], levels["spike"]
    if len(some := np.flatnonzero((high > low)[:-1])):
        ax.fill_between(x, low, high, step="post", lw=0, color=colour, label="inside an op", zorder=2.5)
        # As lines too, since one op of thousands is narrower than a pixel.
        ax.vlines(x[some] + 0.5, low[some], high[some], lw=0.7, color=colour, zorder=2.5)


def _mark_phases(ax: Axes, step: TracedStep) -> None:
    x, phases, across = _edges(step), stretches(step.ops["phase"]), ax.get_xaxis_transform()
    for phase, colour in palette.PHASES.items():
        if spans := [(x[start], x[end] - x[start]) for name, start, end in phases if name == phase]:
            label = phase if phase == "recompute" else None
            ax.broken_barh(spans, (0, 1), transform=across, color=colour, lw=0, zorder=0, label=label)
    # Recomputation cuts backward into pieces, which are named as one.
    for phase, start, end in stretches(step.ops["phase"].replace("recompute", "backward")):
        if phase != "other" and x[end] - x[start] > (x[-1] - x[0]) * 0.009 * len(phase):
            figures.top_label(ax, (x[start] + x[end]) / 2, phase, "center")
