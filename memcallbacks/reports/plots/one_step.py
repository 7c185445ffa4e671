"""Memory across the ops of one traced step."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memcallbacks.errors import UsageError
from memcallbacks.reports import palette
from memcallbacks.reports.detail import Detail, floats, stretches, thinned
from memcallbacks.reports.plots.figures import (
    POINTS,
    finish,
    literal,
    mark_peak,
    panels,
    size_axis,
    top_label,
)
from memcallbacks.units import format_bytes

Levels = dict[str, np.ndarray]

_OF_CACHE = {"active": ":", "reserved": "--"}
_X_TITLE = "Operators, in the order that they ran"


def plot_step(detail: Detail, stacked: bool, name_rank: bool, ax: Axes | None) -> Figure:
    x, levels = _levels(detail)
    ax, peak = ax or panels(1)[0], detail.peak
    known = [] if stacked else [name for name in _OF_CACHE if not np.isnan(levels[name]).all()]
    same = [name for name in known if np.array_equal(levels[name], levels["allocated"])]
    cached = [name for name in known if name not in same]
    highest = max([peak.peak_bytes or 0, *(np.nanmax(levels[name]) for name in cached)])
    unit = size_axis(ax, detail.quantity, highest)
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
    _mark_phases(ax, detail)
    place = f"in {literal(peak.op, 44)}" if peak.op else "at the start"
    place += f" of {literal(peak.module, 32)}" if peak.module else ""
    mark_peak(ax, _peak_position(detail), peak.peak_bytes or 0, unit, place)
    rank = f", rank {detail.global_rank}" if name_rank else ""
    return finish(ax, f"Step {detail.step} on {detail.device}{rank}")


def overlay_steps(details: list[Detail], names: list[str], ax: Axes | None) -> Figure:
    ax, peaks = ax or panels(1)[0], [detail.peak.peak_bytes or 0 for detail in details]
    unit = size_axis(ax, details[0].quantity, max(peaks))
    for detail, size, name, colour in zip(details, peaks, names, palette.RUNS, strict=True):
        x, levels = _levels(detail)
        label = f"{name}: peak {format_bytes(size)}"
        ax.step(x, levels["spike"] / unit, where="post", lw=1.2, color=colour, label=label)
        ax.plot(_peak_position(detail), size / unit, "o", ms=5, color=colour, mec="white", zorder=5)
    ax.set(xlabel=_X_TITLE, xmargin=0)
    return finish(ax, f"Step {details[0].step} against step {details[1].step}")


def _edges(detail: Detail) -> np.ndarray:
    """An op covers x from its `op_index` to the next one's."""
    indices = floats(detail.ops["op_index"])
    return np.append(indices, indices[-1] + 1)


def _levels(detail: Detail) -> tuple[np.ndarray, Levels]:
    """The last level is there twice, for both edges of its op."""
    if detail.ops.empty:
        raise UsageError(f"Step {detail.step} ran no operator on {detail.device}. Plot kind='run' instead.")
    sizes = detail.ops.filter(regex="_bytes$")
    levels = {name.removesuffix("_bytes"): floats(sizes[name]) for name in sizes.columns}
    kept = thinned(POINTS, levels["allocated"], levels["spike"])
    rows = np.append(kept, kept[-1])
    return _edges(detail)[np.append(kept, -1)], {name: values[rows] for name, values in levels.items()}


def _peak_position(detail: Detail) -> float:
    edges = _edges(detail)
    return edges[0] if detail.peak.op is None else edges[floats(detail.ops["peak_bytes"]).argmax()] + 0.5


def _draw_categories(ax: Axes, x: np.ndarray, levels: Levels) -> None:
    below = np.zeros(len(x))
    for name, colour in palette.CATEGORIES.items():
        band = levels[f"live_{name}"]
        if band.any():
            label = name if band.max() > 0.002 * levels["allocated"].max() else None  # or it cannot be seen
            ax.fill_between(x, below, below + band, step="post", lw=0, color=colour, label=label)
            below = below + band


def _draw_spikes(ax: Axes, x: np.ndarray, levels: Levels, colour: str) -> None:
    low, high = levels["allocated"], levels["spike"]
    if len(some := np.flatnonzero((high > low)[:-1])):
        ax.fill_between(x, low, high, step="post", lw=0, color=colour, label="inside an op", zorder=2.5)
        # As lines too, since one op of thousands is narrower than a pixel.
        ax.vlines(x[some] + 0.5, low[some], high[some], lw=0.7, color=colour, zorder=2.5)


def _mark_phases(ax: Axes, detail: Detail) -> None:
    x, phases, across = _edges(detail), stretches(detail.ops["phase"]), ax.get_xaxis_transform()
    for phase, colour in palette.PHASES.items():
        if spans := [(x[start], x[end] - x[start]) for name, start, end in phases if name == phase]:
            label = phase if phase == "recompute" else None
            ax.broken_barh(spans, (0, 1), transform=across, color=colour, lw=0, zorder=0, label=label)
    # Recomputation cuts backward into pieces, which are named as one.
    for phase, start, end in stretches(detail.ops["phase"].replace("recompute", "backward")):
        if phase != "other" and x[end] - x[start] > (x[-1] - x[0]) * 0.009 * len(phase):
            top_label(ax, (x[start] + x[end]) / 2, phase, "center")
