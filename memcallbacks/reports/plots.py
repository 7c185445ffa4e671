"""A run's pictures. They are drawn without pyplot, so they need no display and nothing keeps them open."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from memcallbacks.analysis.findings import findings
from memcallbacks.analysis.peak import Peak, peak
from memcallbacks.analysis.selection import select
from memcallbacks.errors import UsageError
from memcallbacks.reports import palette
from memcallbacks.reports.detail import Detail, floats, stretches, thinned
from memcallbacks.reports.history import History, curve, histories
from memcallbacks.reports.text import path_parts, printable, shortened, unit_for
from memcallbacks.store.records import Records, Where
from memcallbacks.units import format_bytes

KINDS = ("step", "categories", "run")
_POINTS = 4000  # several for each pixel
_HEADROOM = 1.25  # for the names of phases and the peak's label
_OF_RUNS = (palette.LEVELS["allocated_bytes"], palette.LEVELS["peak_bytes"])


class Picture(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def plot(runs: list[Records], kind: str | None, where: Where, step: int | None, ax: Axes | None) -> Figure:
    """One run, or two overlaid."""
    if kind is not None and kind not in KINDS:
        raise UsageError(f"kind={kind!r} is not one of {', '.join(KINDS)}.")
    if kind == "run" and step is not None:
        raise UsageError(f"kind='run' shows every step. Leave out step={step!r}, or pass kind='step'.")
    if kind == "categories" and len(runs) > 1:
        raise UsageError("kind='categories' shows one run. Overlay two with kind='step' or kind='run'.")
    found = [] if kind == "run" else [Detail.highest(run, where, step) for run in runs]
    details = [detail for detail in found if detail is not None]
    if kind == "run" or (kind is None and len(details) < len(runs)):
        return _plot_run(runs, where, ax)
    for run, detail in zip(runs, found, strict=True):
        if detail is None:
            select(run, where)  # raises, and says how to get a trace
    if len(runs) == 1:
        return plot_step(details[0], kind == "categories", len(runs[0].ranks()) > 1, ax)
    return _overlay_steps(details, _names(runs), ax or _panels([1])[0])


def plot_step(detail: Detail, stacked: bool, name_rank: bool = False, ax: Axes | None = None) -> Figure:
    ax = ax or _panels([1])[0]
    x, levels = _op_levels(detail)
    cached = [] if stacked or detail.device == "cpu" else ["active_bytes", "reserved_bytes"]
    cached = [name for name in cached if not np.isnan(levels[name]).all()]
    highest = max([detail.peak.peak_bytes or 0, *(np.nanmax(levels[name]) for name in cached)])
    unit = _size_axis(ax, highest, detail.quantity)
    after, spikes = levels["allocated_bytes"] / unit, levels["spike_bytes"] / unit

    if stacked:
        bands = {name: levels[f"live_{name}_bytes"] / unit for name in palette.CATEGORIES}
        bands = {name: band for name, band in bands.items() if band.max() > 0.002 * highest / unit}
        below = np.zeros(len(x))
        for name, band in bands.items():
            ax.fill_between(
                x, below, below + band, step="post", lw=0, color=palette.CATEGORIES[name], label=name
            )
            below = below + band
    else:
        colour = palette.LEVELS["allocated_bytes"]
        ax.fill_between(x, after, step="post", lw=0, color=colour, alpha=0.13)
        ax.step(x, after, where="post", lw=1.4, color=colour, label="allocated", zorder=3)
    if (spikes > after).any():
        colour = palette.CATEGORIES["workspace"] if stacked else palette.LEVELS["peak_bytes"]
        _draw_spikes(ax, x, after, spikes, colour, "inside an op")
    for name, style in zip(("active_bytes", "reserved_bytes"), (":", "--"), strict=True):
        if name in cached:
            label, colour = name.removesuffix("_bytes"), palette.LEVELS[name]
            ax.step(x, levels[name] / unit, style, where="post", lw=1.2, color=colour, label=label, zorder=4)

    _mark_phases(ax, detail)
    _op_axis(ax, x[-1])
    _mark_peak(ax, _peak_position(detail), detail.peak, unit, _place(detail.peak))
    rank = f", rank {detail.global_rank}" if name_rank else ""
    return _finish(ax, f"Step {detail.step} on {detail.device}{rank}")


def _overlay_steps(details: list[Detail], names: list[str], ax: Axes) -> Figure:
    unit = _size_axis(ax, max(detail.peak.peak_bytes or 0 for detail in details), details[0].quantity)
    for detail, name, colour in zip(details, names, _OF_RUNS, strict=True):
        x, levels = _op_levels(detail)
        size = detail.peak.peak_bytes or 0
        label = f"{name}: step {detail.step}, peak {format_bytes(size)}"
        ax.step(x, levels["spike_bytes"] / unit, where="post", lw=1.3, color=colour, label=label)
        ax.plot(_peak_position(detail), size / unit, "o", ms=5, color=colour, mec="white", zorder=5)
    _op_axis(ax, max(len(detail.ops) for detail in details))
    return _finish(ax, "The highest level in each operator")


def _op_levels(detail: Detail) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Op `n` covers x from `n` to `n + 1`, so the last level is there twice."""
    if detail.ops.empty:
        raise UsageError(f"Step {detail.step} ran no operator on {detail.device}. Plot kind='run' instead.")
    levels = {name: floats(detail.ops[name]) for name in detail.ops.columns if name.endswith("_bytes")}
    kept = thinned(_POINTS, levels["allocated_bytes"], levels["spike_bytes"])
    rows = np.append(kept, kept[-1])
    return np.append(kept, kept[-1] + 1), {name: values[rows] for name, values in levels.items()}


def _draw_spikes(ax: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str, label: str) -> None:
    ax.fill_between(x, low, high, step="post", lw=0, color=colour, label=label, zorder=2.5)
    some = (high > low)[:-1]  # as lines too, since one op of thousands is narrower than a pixel
    ax.vlines(x[:-1][some] + 0.5, low[:-1][some], high[:-1][some], lw=0.7, color=colour, zorder=2.5)


def _peak_position(detail: Detail) -> float:
    return 0 if detail.peak.op is None else int(floats(detail.ops["peak_bytes"]).argmax()) + 0.5


def _place(found: Peak) -> str:
    if found.op is None:
        return "at the start"
    return f"in {_text(found.op, 44)}" + (f" of {_text(found.module, 32)}" if found.module else "")


def _mark_phases(ax: Axes, detail: Detail) -> None:
    phases, count = stretches(detail.ops["phase"]), len(detail.ops)
    across = ax.get_xaxis_transform()
    for phase, colour in palette.PHASES.items():
        spans = [(start, end - start) for name, start, end in phases if name == phase]
        ax.broken_barh(spans, (0, 1), transform=across, color=colour, lw=0, zorder=0)
    # Recomputation and loose frees cut backward into pieces, which are named as one.
    whole = detail.ops["phase"].replace("recompute", "backward")
    for phase, start, end in stretches(whole):
        if phase != "other" and end - start > count * 0.009 * len(phase):
            style: dict[str, Any] = {"ha": "center", "va": "top", "size": 9, "color": "0.35"}
            ax.text((start + end) / 2, 0.985, phase, transform=across, **style)
    if any(name == "recompute" for name, _, _ in phases):
        ax.fill_between([], [], color=palette.PHASES["recompute"], label="recompute")


def _plot_run(runs: list[Records], where: Where, ax: Axes | None) -> Figure:
    peaks = [peak(run, where) for run in runs]
    shown = [_history(run, where, found) for run, found in zip(runs, peaks, strict=True)]
    curves = [history.curves(_POINTS) for history in shown]
    tensors = ["peak_bytes"] if runs[1:] else ["reserved_bytes", "peak_bytes", "allocated_bytes"]
    groups = {"Tensors": tensors, "RSS": ["rss_bytes"], "Step time": ["duration_s"]}
    groups = {title: names for title, names in groups.items() if any(set(names) & set(c) for c in curves)}
    if not groups:
        raise UsageError("No step of this run has a level or a duration, so there is nothing to plot.")
    panels = [ax] if ax else _panels([2.6, 1, 1][: len(groups)])
    run_names = _names(runs)
    words = {"peak_bytes": "peak", "allocated_bytes": "after the step", "reserved_bytes": "reserved"}

    for panel, (title, names) in zip(panels, groups.items(), strict=False):
        highest = max(each[name][1].max() for each in curves for name in names if name in each)
        if title == "Tensors":
            highest = max(highest, *(found.peak_bytes or 0 for found in peaks))
        unit = _time_axis(panel, highest) if title == "Step time" else _size_axis(panel, highest, title)
        for each, run_name, run_colour in zip(curves, run_names, _OF_RUNS, strict=False):
            for name in filter(each.__contains__, names):
                x, y = each[name]
                colour, label = (
                    (run_colour, run_name) if runs[1:] else (palette.LEVELS[name], words.get(name))
                )
                style = ("--" if name == "reserved_bytes" else "-") + ("." if len(x) < 30 else "")
                panel.plot(x, y / unit, style, lw=1.2, color=colour, label=label)
        if title == "Tensors" and not runs[1:]:
            _draw_lowest_rank(panel, runs[0], where, shown[0], unit)
            when = "next to step" if peaks[0].between_steps else "in step"
            _mark_peak(panel, peaks[0].step or 0, peaks[0], unit, f"{when} {peaks[0].step}")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panels[-1].set_xlabel("Step")
    if runs[1:]:
        return _finish(panels[0], "The peak of each step" if "Tensors" in groups else "Each step")
    _mark_epochs(panels, shown[0])
    _mark_findings(panels[0], runs[0], shown[0])
    rank = f", rank {shown[0].global_rank}" if len(runs[0].ranks()) > 1 else ""
    return _finish(panels[0], f"The whole run on {shown[0].device}{rank}")


def _history(records: Records, where: Where, found: Peak) -> History:
    ranks = records.ranks_in(where) if found.global_rank is None else [found.global_rank]
    for rank in ranks:
        for history in histories(records, rank):
            if found.device in (None, history.device):
                return history
    raise UsageError("This run has no steps, so there is nothing to plot.")


def _draw_lowest_rank(ax: Axes, records: Records, where: Where, history: History, unit: int) -> None:
    if len(records.ranks_in(where)) > 1:
        steps = records.frame("steps", where, ["step", "device", "peak_bytes"])
        steps = steps[steps["device"].str.startswith(history.device.partition(":")[0])]
        x, y = curve(steps.groupby("step", as_index=False)["peak_bytes"].min(), "peak_bytes", _POINTS)
        ax.plot(x, y / unit, ":", lw=1.2, color="0.25", label="lowest peak of all ranks")


def _mark_epochs(panels: list[Axes], history: History) -> None:
    if starts := history.epoch_starts(12):
        for panel in panels:
            for step, _ in starts:
                panel.axvline(step, lw=0.7, color="0.8", zorder=0)
        for position, (step, epoch) in enumerate(starts):
            name = f" epoch {epoch}" if position == 0 or len(starts) < 8 else f" {epoch}"
            panels[0].text(
                step, 0.985, name, transform=panels[0].get_xaxis_transform(), va="top", size=8, color="0.4"
            )


def _mark_findings(ax: Axes, records: Records, history: History) -> None:
    marks = history.marks(findings(records, Where(history.global_rank)))
    for (kind, rows), marker in zip(marks.groupby("kind", sort=False), "^sDvPX*", strict=False):
        steps, across = floats(rows["step"]), ax.get_xaxis_transform()
        label = _text(kind, 30).replace("_", " ")
        ax.vlines(steps, 0, 0.9, transform=across, lw=0.8, color=palette.ALERT, alpha=0.5)
        ax.plot(steps, [0.03] * len(steps), marker, ms=6, transform=across, color=palette.ALERT, label=label)


def _mark_peak(ax: Axes, x: float, found: Peak, unit: int, place: str) -> None:
    if found.peak_bytes is None:
        return
    y, (left, right) = found.peak_bytes / unit, ax.get_xlim()
    ax.plot(x, y, "o", ms=5, color="black", mec="white", zorder=6, clip_on=False)
    size = format_bytes(found.peak_bytes)
    # The label slides along the dot as the dot goes along the axis, so it never leaves the picture.
    label = ax.annotate(f"Peak {size} {place}", (x, y), (0, 0), textcoords="offset points", size=9, zorder=6)
    width = label.get_window_extent().width * 72 / ax.figure.dpi
    label.set_position((-width * (x - left) / (right - left), 7))
    label.set_in_layout(False)


def _panels(heights: list[float]) -> list[Axes]:
    figure = Picture(figsize=(9, 3.4 + 0.8 * len(heights)), layout="constrained", dpi=130)
    return list(figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0])


def _size_axis(ax: Axes, highest: float, title: str) -> int:
    unit, name = unit_for(highest)
    _value_axis(ax, f"{title} ({name})", highest / unit)
    return unit


def _time_axis(ax: Axes, highest: float) -> Any:
    unit, name = (1, "s") if highest >= 2 else (0.001, "ms")
    _value_axis(ax, f"Step time ({name})", highest / unit)
    return unit


def _value_axis(ax: Axes, label: str, highest: float) -> None:
    ax.set(ylabel=label, ylim=(0, highest * _HEADROOM or 1), axisbelow=True)
    ax.margins(x=0.01)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="black", alpha=0.08)


def _op_axis(ax: Axes, count: int) -> None:
    ax.set(xlabel="Operators, in the order that they ran", xlim=(0, count))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def _finish(ax: Axes, title: str) -> Any:
    ax.set_title(_text(title, 60), loc="left", size=11, weight="bold")
    handles, labels = ax.get_legend_handles_labels()
    if len(labels) > 4:  # in the order of the bands
        ax.legend(
            handles[::-1], labels[::-1], loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9
        )
    elif labels:
        in_a_row = sum(map(len, labels)) < 60
        style: dict[str, Any] = {"frameon": False, "fontsize": 9, "borderaxespad": 0, "columnspacing": 1.4}
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(labels) if in_a_row else 1, **style)
    return ax.figure


def _names(runs: list[Records]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    paths = [path_parts(run.path) for run in runs]
    for length in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-length:]) for parts in paths]
        if all(names) and len(set(names)) == len(names):
            return [
                _text(f" {name}" if name[0] == "_" else name, 40) for name in names
            ]  # or no legend shows it
    return ["first run", "second run"][: len(runs)]


def _text(name: Any, width: int) -> str:
    """Between two dollar signs, matplotlib would read mathematics."""
    return shortened(printable(name), width).replace("$", r"\$")
