"""A run's pictures. They are drawn without pyplot, so they need no display and nothing keeps them open."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memcallbacks.analysis.selection import highest, required, traced_steps
from memcallbacks.errors import UsageError
from memcallbacks.reports.formatting import path_parts
from memcallbacks.reports.plots.figures import literal
from memcallbacks.reports.plots.one_step import overlay_steps, plot_step
from memcallbacks.reports.plots.whole_run import plot_run
from memcallbacks.store.run_data import Filter, RunData

KINDS = ("step", "categories", "run")


def plot(runs: list[RunData], kind: str | None, where: Filter, step: int | None, ax: Axes | None) -> Figure:
    """One run, or two overlaid."""
    if kind is not None and kind not in KINDS:
        raise UsageError(f"kind={kind!r} is not one of {', '.join(KINDS)}. A second run goes in `other=`.")
    if kind == "run" and step is not None:
        raise UsageError(f"kind='run' shows every step. Leave out step={step!r}, or pass kind='step'.")
    if kind == "categories" and len(runs) > 1:
        raise UsageError("kind='categories' shows one run. Overlay two with kind='step' or kind='run'.")
    if ax is not None and not isinstance(ax, Axes):
        raise UsageError(f"`ax` got a {type(ax).__name__}. Pass one matplotlib Axes.")
    found = [] if kind == "run" else [highest(traced_steps(run, where, step)) for run in runs]
    if kind == "run" or (kind is None and not all(each and len(each.ops) for each in found)):
        return plot_run(runs, _names(runs), where, ax)
    steps = [required(each) for each in found]
    if len(runs) == 1:
        return plot_step(steps[0], kind == "categories", len(runs[0].ranks()) > 1, ax)
    return overlay_steps(steps, _names(runs), ax)


def _names(runs: list[RunData]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart. Every logger's run is called `memory`."""
    paths = [path_parts(str(run.path or "").removesuffix("/memory")) for run in runs]
    for length in range(1, max(map(len, paths)) + 1):
        names = [literal("/".join(parts[-length:]), 40) for parts in paths]
        if all(names) and len(set(names)) == len(names):
            return [f" {name}" if name[0] == "_" else name for name in names]  # or no legend would show it
    return ["first run", "second run"][: len(runs)]
