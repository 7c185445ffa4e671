"""Puts the verdicts on growing variables into words."""

from memcallbacks.store.notes import Growth, Note, only
from memcallbacks.units import format_bytes, short_source

_STAGES = {"val": "validation", "test": "test", "predict": "prediction"}
_PINNED = 4  # a storage this many times larger than the tensor that is kept of it


def _pins_storage(growth: Growth) -> bool:
    return bool(growth.view_bytes and (growth.storage_bytes or 0) >= _PINNED * growth.view_bytes)


def message_for(growth: Growth) -> str:
    name = f"`{growth.holder}`" + (f" ({growth.scope})" if growth.scope else "")
    step = f"a {_STAGES[growth.stage]} step" if growth.stage in _STAGES else "a step"
    made = f", made at {short_source(growth.source)}" if growth.source else ""
    made += f" in module {growth.module}" if made and growth.module else ""
    if growth.form == "cycle":
        name = growth.holder[0].upper() + growth.holder[1:] if " " in growth.holder else f"`{growth.holder}`"
        return (
            f"{name} is in a reference cycle, so it stays until Python's collector runs: "
            f"{_gain(growth, step)}{made}. Up to {format_bytes(growth.total_bytes)} of it waited as garbage."
        )
    saved = format_bytes(growth.saved_bytes_per_step)
    cost = f"{saved} of saved tensors" if growth.saved_bytes_per_step else "nodes in host memory"
    if growth.form == "graph":
        return (
            f"{name} is not detached, so it gains an autograd graph {step}{made}. It holds the "
            f"graphs of {growth.graphs:,} steps, each with its {cost}."
            + outlook(growth.steps_left, growth.fills)
        )
    sentences = f"{name} gains {_gain(growth, step)}{made}."
    if _pins_storage(growth):
        view, storage = format_bytes(growth.view_bytes), format_bytes(growth.storage_bytes)
        sentences += f" Each is a {view} view that keeps its whole {storage} storage alive."
    if growth.graphs_per_step:
        sentences += f" Each keeps its step's autograd graph, with its {cost}."
    graphs = f" and {growth.graphs:,} graphs" if growth.graphs_per_step else ""
    total = format_bytes(growth.total_bytes) + graphs
    if growth.is_leak:
        return f"{sentences} It holds {total} so far.{outlook(growth.steps_left, growth.fills)}"
    return f"{sentences} It reaches about {total} in one pass."


def _gain(growth: Growth, step: str) -> str:
    if growth.host_bytes_per_step > growth.tensor_bytes_per_step:
        return f"{format_bytes(growth.host_bytes_per_step)} of arrays, bytes or text {step}"
    if growth.tensors_per_step <= 0:
        return f"{format_bytes(growth.tensor_bytes_per_step)} {step}"
    if growth.tensors_per_step > 1.25:
        return f"{growth.tensors_per_step:.0f} tensors ({format_bytes(growth.tensor_bytes_per_step)}) {step}"
    size = format_bytes(growth.tensor_bytes_per_step / growth.tensors_per_step)
    every = round(1 / growth.tensors_per_step)
    return f"one {size} tensor " + (step if every == 1 else f"every {every:,} {step[2:]}s")


def advice_for(growth: Growth) -> str:
    if growth.form == "cycle":
        return "Break the cycle: hold the back reference with `weakref`, or set it to None after each step."
    if growth.form == "graph" or growth.graphs_per_step:
        return "Keep `.item()` or `.detach()` of the value, not the tensor that has a graph."
    if _pins_storage(growth):
        return "Keep `.clone()` of the slice, so that the rest of its storage is freed."
    if growth.is_metric and growth.is_leak:
        return "Call the metric's `reset()` at the end of each epoch, or give `self.log` the metric itself."
    if "hook" in growth.scope.lower() and growth.is_leak:
        return "Remove the hook once you have what you need, or have it overwrite its last output."
    if not growth.is_leak:
        return "If that is too much, reduce each step's values as they come, or keep them on disk."
    if growth.form == "tensor":
        return f"Cut `{growth.holder}` to a fixed length, or start it afresh in each epoch."
    return f"Clear `{growth.holder}` once it is used, or bound it with `collections.deque(maxlen=...)`."


def outlook(steps_left: float | None, device: str | None) -> str:
    """A sentence with a space before it, or nothing if memory would last for any run."""
    if steps_left is None or steps_left > 1e7:
        return ""
    place = "host memory" if device in (None, "cpu") else device
    return f" At this rate {place} is full in about {float(f'{steps_left:.2g}'):,.0f} steps."


def growths(notes: list[Note]) -> list[Growth]:
    """The last verdict on each variable in each fit, from one rank's notes."""
    return list({(each.fit, each.holder, each.scope): each for each in only(Growth, notes)}.values())
