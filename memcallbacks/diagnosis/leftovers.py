"""Memory that is no part of the model or the step, by the variable that holds it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from memcallbacks.analysis.selection import highest
from memcallbacks.diagnosis.finding import Finding
from memcallbacks.diagnosis.holders import growths
from memcallbacks.diagnosis.libraries import library_advice
from memcallbacks.diagnosis.series import StepSeries
from memcallbacks.store.notes import Holding, Note, Oom, only
from memcallbacks.units import MIB, counted, format_bytes

_ALL_SHARE, _OWN_SHARE, _MOST = 0.1, 0.05, 3
_LARGE_DATA = 16 * MIB  # the host is where a data set belongs
# The words in the name of a copy that is kept on purpose. Its update may well lie between the steps.
_ON_PURPOSE = re.compile(r"(?i)(?<![a-z])(ema|swa|averaged?|avg|shadow|teacher|best|target|ref)(?![a-z])")
_CONTENTS = {
    "graph": " in the outputs and the autograd graph of an earlier step",
    "optimizer": " of optimizer state",
    "data": " of a data set",
    "traceback": " in the variables of an exception's traceback",
    "output": " in the results of earlier cells",
}
_ADVICE = {
    "graph": "Keep only `.item()` or `.detach()` of it, or let go of it as the step ends. Compute what needs "
    "no gradient under `torch.no_grad()`.",
    "garbage": "Call `gc.collect()` after letting go of it, such as between two fits, or break the cycle.",
    "output": "Run `%reset -f out`, and end a cell with `;` so that its result is not kept.",
}
_LAST_ERROR = (
    "Set `sys.last_value`, `sys.last_traceback` and `sys.last_exc` to None, and call `gc.collect()`."
)
_KEPT_ERROR = "Keep `str()` of the error, not the error. Try again after the `except` block, not inside it."
_EACH_FIT = "Keep only each fit's scores, and save on disk what you need later."


def leftovers(series: StepSeries) -> Iterator[Finding]:
    """The large holders at the peak of the fit's highest traced step."""
    notes = [each for each in only(Holding, series.notes) if each.fit == series.fit]
    notes = [each for each in notes if each.moment == "peak" and each.device == series.device]
    if not notes or not (
        step := highest([s for steps in series.stages.values() for s in series.traced(steps)])
    ):
        return
    at_peak = [each for each in notes if each.step == step.step]
    for each in _worth_telling(at_peak, step.peak_bytes, series.notes):
        if each.content == "data" and each.device == "cpu" and each.size_bytes < _LARGE_DATA:
            continue
        share = f"{each.size_bytes / step.peak_bytes:.0%} of the peak"
        yield series.finding(
            "leftover",
            "info",
            _message(each, share),
            _advice(each),
            each.size_bytes,
            holder=each.holder,
            step=each.step,
            subject=f"{each.holder} {each.scope}",
        )


def held_at(error: Oom, notes: list[Note]) -> list[Holding]:
    """The large holders at an out-of-memory error, which is one of the rank's `notes`."""
    wanted = ("error", error.fit, error.next_step)
    held = [each for each in only(Holding, notes) if (each.moment, each.fit, each.step) == wanted]
    held = [each for each in held if str(each.device).startswith(str(error.device))]  # it may say only "cuda"
    level = max(error.allocated_bytes or 0, sum(error.breakdown.values()))
    return _worth_telling(held, level, notes, leaks_only=True)


def advice_about(held: Holding, fix: str | None = None) -> str:
    """What a holder has, and what to do about it. A known `fix` counts for a variable of the user's."""
    is_own = library_advice(held.holder, held.scope) is None
    return f"{_message(held)} {fix if fix and is_own else _advice(held)}"


def _worth_telling(
    held: Iterable[Holding], level: int, notes: list[Note], *, leaks_only: bool = False
) -> list[Holding]:
    """The largest holders, if all together matter. One that is reported for its growth is left to that."""
    told = (each for each in growths(notes) if each.is_leak or (each.verdict != "bounded" and not leaks_only))
    growing = [(each.fit, each.scope, each.holder) for each in told]
    steady = [
        each
        for each in {(each.holder, each.scope): each for each in held}.values()
        if not any(key == [each.fit, each.scope] and _overlap(name, each.holder) for *key, name in growing)
    ]
    if sum(each.size_bytes for each in steady) <= _ALL_SHARE * level:
        return []
    used = {(each.holder, each.scope) for each in only(Holding, notes) if each.is_used}
    large = (
        replace(each, is_used=True) if (each.holder, each.scope) in used else each
        for each in steady
        if each.size_bytes >= max(_OWN_SHARE * level, MIB)
    )
    return sorted(large, key=lambda each: -each.size_bytes)[:_MOST]


def _overlap(first: str, second: str) -> bool:
    """Whether one variable is the other, or a part of it."""
    steps = (re.findall(r"\[[^\]]*\]|[^.\[]+", name) for name in (first, second))
    return all(a == b or "[*]" in (a, b) for a, b in zip(*steps, strict=False))


def _message(held: Holding, share: str = "") -> str:
    size = ("about " if held.is_estimate else "") + format_bytes(held.size_bytes)
    share = share and f", {share}"
    if held.content == "garbage":
        name = held.holder[0].upper() + held.holder[1:] if " " in held.holder else f"`{held.holder}`"
        return (
            f"{name} is garbage in a reference cycle. Until Python's collector runs it holds {size}{share}."
        )
    name = f"`{held.holder}`" + (f" ({held.scope})" if held.scope else "")
    content = _CONTENTS.get(held.content, "")
    if held.content == "model":
        content = f" in {counted(held.models, 'other model')}" if held.models > 1 else " in another model"
    holds = f"holds {size}{content}{share}."
    if held.bytes_per_fit:
        gain, models = format_bytes(held.bytes_per_fit), held.models_per_fit or 0
        gain = f"one {gain} model" if models == 1 else f"{models} models ({gain})" if models > 1 else gain
        return f"{name} gains {gain} a fit. It {holds}"
    if held.is_used is None or held.content not in ("tensors", "model", "optimizer", "graph"):
        return f"{name} {holds}"
    return f"{name} {holds} " + ("The steps read it." if held.is_used else "No traced step reads it.")


def _advice(held: Holding) -> str:
    if held.content == "traceback":
        return _LAST_ERROR if held.holder.startswith("sys.") else _KEPT_ERROR
    if held.content in ("garbage", "output"):
        return _ADVICE[held.content]
    if advice := library_advice(held.holder, held.scope):
        return advice
    on_host = held.device == "cpu"
    if held.content == "data":
        place = "map it from a file" if on_host else "keep it on the CPU, and move one batch at a time"
        return f"Training needs it. If memory is short, store it in a smaller dtype, or {place}."
    if held.content == "graph" and not held.is_used:
        return _ADVICE["graph"]
    if held.bytes_per_fit and not held.is_used:
        return _EACH_FIT if on_host else f"{_EACH_FIT} Or move it to the CPU as the fit ends."
    if held.is_used or _ON_PURPOSE.search(held.holder):
        reason = "Training needs it" if held.is_used else "It seems to be kept on purpose"
        ways = "a smaller dtype would do" + ("" if on_host else ", or whether it can stay on the CPU")
        return f"{reason}. If memory is short, see whether {ways}."
    is_variable = held.holder.isidentifier() and not held.scope.startswith("kept by")
    free = f"free it with `del {held.holder}`" if is_variable else "let go of it"
    spent = "a checkpoint that has been loaded" if held.content == "tensors" else "left from an earlier fit"
    elsewhere = "" if on_host else " If you need it later, keep it on the CPU."
    return f"If it is {spent}, or otherwise no longer needed, {free} before training.{elsewhere}"
