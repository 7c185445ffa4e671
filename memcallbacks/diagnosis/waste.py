"""Waste in the highest traced step of a fit, with what ending it would save."""

from collections.abc import Iterator

from memcallbacks.analysis.selection import highest
from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.series import StepSeries
from memcallbacks.savings import checkpointing, optimizers, read_step, waste
from memcallbacks.savings.convolutions import unfolded_count
from memcallbacks.savings.step import Step, together
from memcallbacks.units import MIB, format_bytes

_WORTH_SHARE, _WORTH_BYTES = 0.05, MIB
_WORKSPACE_SHARE = 0.2  # every kernel needs some
# By kind of finding: its severity, the change that has evidence of it, and what leads up to that one's line.
_WASTES = {
    "old_gradients": ("info", optimizers.early_zero_grad, "Free them right after the update"),
    "foreach": ("info", optimizers.fused_optimizer, "Update without them"),
    "unused_graph": ("info", waste.no_grad, "Build no graph there"),
    "repeated_casts": ("info", waste.cast_once, "Cast each weight once"),
    "idle_checkpointing": ("warning", checkpointing.checkpointing, "Have it run"),
}


def wastes(series: StepSeries) -> Iterator[Finding]:
    if (traced := highest(series.traced(series.stages[series.stage]), steady=True)) is None:
        return
    step = read_step(traced)
    if not step.is_whole:  # the error's own report has the changes
        return
    for kind, (severity, propose, advice) in _WASTES.items():
        if (change := propose(step)) and change.evidence:
            saving = step.peak() - step.peak(change.edit(step))
            if _is_worth(step, saving, _WORTH_SHARE):
                message = f"{change.evidence} With that changed, {_outcome(step, saving)}."
                place = {"source": change.source, "step": traced.step}
                yield series.finding(kind, severity, message, f"{advice}: `{change.how}`.", saving, **place)
    yield from _workspaces(series, step)


def _is_worth(step: Step, saving: int, share: float) -> bool:
    return saving >= max(share * step.traced.peak_bytes, _WORTH_BYTES)


def _outcome(step: Step, saving: int) -> str:
    share = saving / step.traced.peak_bytes
    return f"the peak of step {step.traced.step} would fall by {format_bytes(saving)} ({share:.0%})"


def _workspaces(series: StepSeries, step: Step) -> Iterator[Finding]:
    """All are taken out together, as the next op's would else set the peak. Those of cuBLAS stay."""
    spaces = [each for each in step.of("workspace") if each.phase != "optimizer" and each.freed < step.end]
    saving = step.peak() - step.peak(block.scaled(0) for block in spaces)
    if not _is_worth(step, saving, _WORKSPACE_SHARE):
        return
    levels = step.levels()
    op = max((each.maker for each in spaces if each.maker), key=lambda op: levels(op.start, op.end))
    own = together(block for block in op.makes if block.category == "workspace")
    advice = "Run it on a part of its input at a time."
    if step.device_type == "cpu" and 0 < 2 * unfolded_count(op.forward or op) <= own:
        advice = (
            "Torch unfolds this input since oneDNN takes no small batch of one, nor bfloat16 on some CPUs. "
            "Use a batch of two in float32, or smaller patches."
        )
    elif "conv" in op.name:
        advice = "Run it on a part of the batch at a time, or try a channels-last memory format."
    yield series.finding(
        "workspace",
        "info",
        f"At the peak, {op.name}{f' of {op.module}' if op.module else ''} takes {format_bytes(own)} of "
        f"workspace. Without the operators' workspaces {_outcome(step, saving)}.",
        advice,
        saving,
        source=op.source,
        step=step.traced.step,
    )
