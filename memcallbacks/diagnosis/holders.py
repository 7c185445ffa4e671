"""Puts the verdicts on growing variables into words."""

from memcallbacks.store.notes import Holder, Note, only
from memcallbacks.units import format_bytes, short_source

_STAGES = {"val": "validation", "test": "test", "predict": "prediction"}
_PINNED = 4  # a storage this many times larger than the tensor that is kept of it


def _pins_storage(held: Holder) -> bool:
    return bool(held.view_bytes and (held.storage_bytes or 0) >= _PINNED * held.view_bytes)


def message_for(held: Holder) -> str:
    name = f"`{held.holder}`" + (f" ({held.scope})" if held.scope else "")
    step = f"a {_STAGES[held.stage]} step" if held.stage in _STAGES else "a step"
    made = f", made at {short_source(held.source)}" if held.source else ""
    made += f" in module {held.module}" if made and held.module else ""
    if held.form == "cycle":
        name = held.holder[0].upper() + held.holder[1:] if " " in held.holder else f"`{held.holder}`"
        return (
            f"{name} is in a reference cycle, so it stays until Python's collector runs: "
            f"{_gain(held, step)}{made}. Up to {format_bytes(held.total_bytes)} of it waited as garbage."
        )
    saved = format_bytes(held.saved_bytes_per_step)
    cost = f"{saved} of saved tensors" if held.saved_bytes_per_step else "nodes in host memory"
    if held.form == "graph":
        return (
            f"{name} is not detached, so it gains an autograd graph {step}{made}. It holds the "
            f"graphs of {held.graphs:,} steps, each with its {cost}." + outlook(held.steps_left, held.fills)
        )
    sentences = f"{name} gains {_gain(held, step)}{made}."
    if _pins_storage(held):
        view, storage = format_bytes(held.view_bytes), format_bytes(held.storage_bytes)
        sentences += f" Each is a {view} view that keeps its whole {storage} storage alive."
    if held.graphs_per_step:
        sentences += f" Each keeps its step's autograd graph, with its {cost}."
    total = format_bytes(held.total_bytes) + (f" and {held.graphs:,} graphs" if held.graphs_per_step else "")
    if held.is_leak:
        return f"{sentences} It holds {total} so far.{outlook(held.steps_left, held.fills)}"
    return f"{sentences} It reaches about {total} in one pass."


def _gain(held: Holder, step: str) -> str:
    if held.host_bytes_per_step > held.tensor_bytes_per_step:
        return f"{format_bytes(held.host_bytes_per_step)} of arrays, bytes or text {step}"
    if held.tensors_per_step <= 0:
        return f"{format_bytes(held.tensor_bytes_per_step)} {step}"
    if held.tensors_per_step > 1.25:
        return f"{held.tensors_per_step:.0f} tensors ({format_bytes(held.tensor_bytes_per_step)}) {step}"
    size = format_bytes(held.tensor_bytes_per_step / held.tensors_per_step)
    every = round(1 / held.tensors_per_step)
    return f"one {size} tensor " + (step if every == 1 else f"every {every:,} {step[2:]}s")


def advice_for(held: Holder) -> str:
    if held.form == "cycle":
        return "Break the cycle: hold the back reference with `weakref`, or set it to None after each step."
    if held.form == "graph" or held.graphs_per_step:
        return "Keep `.item()` or `.detach()` of the value, not the tensor that has a graph."
    if _pins_storage(held):
        return "Keep `.clone()` of the slice, so that the rest of its storage is freed."
    if held.is_metric and held.is_leak:
        return "Call the metric's `reset()` at the end of each epoch, or give `self.log` the metric itself."
    if "hook" in held.scope.lower() and held.is_leak:
        return "Remove the hook once you have what you need, or have it overwrite its last output."
    if not held.is_leak:
        return "If that is too much, reduce each step's values as they come, or keep them on disk."
    if held.form == "tensor":
        return f"Cut `{held.holder}` to a fixed length, or start it afresh in each epoch."
    return f"Clear `{held.holder}` once it is used, or bound it with `collections.deque(maxlen=...)`."


def outlook(steps_left: float | None, device: str | None) -> str:
    """A sentence with a space before it, or nothing if memory would last for any run."""
    if steps_left is None or steps_left > 1e7:
        return ""
    place = "host memory" if device in (None, "cpu") else device
    return f" At this rate {place} is full in about {float(f'{steps_left:.2g}'):,.0f} steps."


def holders(notes: list[Note]) -> list[Holder]:
    """The last verdict on each variable in each fit, from one rank's notes."""
    return list({(held.fit, held.holder, held.scope): held for held in only(Holder, notes)}.values())
