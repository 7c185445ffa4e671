"""A variable that was seen to grow: the note that the live search stores, and its words."""

from dataclasses import dataclass, fields

from memcallbacks.store.schema import Row
from memcallbacks.units import format_bytes, short_source

_STAGES = {"val": "validation", "test": "test", "predict": "prediction"}
_PINNED = 4  # a storage this many times larger than the tensor that is kept of it


@dataclass(frozen=True)
class Holder:
    """`verdict` is "leak", "accumulation" (it is let go at times) or "bounded" (it cannot or did not go on).

    `form` is "container", "graph" (one tensor whose graph reaches ever further back), "tensor" (one that is
    made ever longer) or "cycle" (garbage). Rates are per step of `stage`, or of any if that is None.
    """

    holder: str = ""
    scope: str = ""
    verdict: str = "bounded"
    form: str = "container"
    fit: int | None = None
    stage: str | None = None
    first_step: int | None = None
    device: str | None = None
    tensors: int = 0
    graphs: int = 0
    tensor_bytes: int = 0
    host_bytes: int = 0
    tensors_per_step: float = 0
    graphs_per_step: float = 0
    tensor_bytes_per_step: float = 0
    host_bytes_per_step: float = 0
    saved_bytes_per_step: float = 0  # tensors that the graphs have saved for backward
    rss_per_step: float = 0
    view_bytes: int | None = None  # of the largest tensor, and of its storage
    storage_bytes: int | None = None
    is_metric: bool = False
    source: str | None = None
    module: str | None = None
    steps_left: int | None = None
    fills: str | None = None  # the device that is full by then

    @property
    def is_leak(self) -> bool:
        return self.verdict == "leak"

    @property
    def total_bytes(self) -> int:
        steps = self.graphs / self.graphs_per_step if self.graphs_per_step else 0
        return self.tensor_bytes + self.host_bytes + round(steps * self.saved_bytes_per_step)

    @property
    def _pins_storage(self) -> bool:
        return bool(self.view_bytes and (self.storage_bytes or 0) >= _PINNED * self.view_bytes)

    def message(self) -> str:
        name = f"`{self.holder}`" + (f" ({self.scope})" if self.scope else "")
        step = f"a {_STAGES[self.stage]} step" if self.stage in _STAGES else "a step"
        made = f", made at {short_source(self.source)}" if self.source else ""
        made += f" in module {self.module}" if made and self.module else ""
        if self.form == "cycle":
            name = self.holder[0].upper() + self.holder[1:] if " " in self.holder else f"`{self.holder}`"
            return (
                f"{name} is in a reference cycle, so it stays until Python's collector runs: "
                f"{self._gain(step)}{made}. Up to {format_bytes(self.total_bytes)} of it waited as garbage."
            )
        saved = format_bytes(self.saved_bytes_per_step)
        cost = f"{saved} of saved tensors" if self.saved_bytes_per_step else "nodes in host memory"
        if self.form == "graph":
            return (
                f"{name} is not detached, so it gains an autograd graph {step}{made}. It holds the "
                f"graphs of {self.graphs:,} steps, each with its {cost}."
                + outlook(self.steps_left, self.fills)
            )
        sentences = f"{name} gains {self._gain(step)}{made}."
        if self._pins_storage:
            view, storage = format_bytes(self.view_bytes), format_bytes(self.storage_bytes)
            sentences += f" Each is a {view} view that keeps its whole {storage} storage alive."
        if self.graphs_per_step:
            sentences += f" Each keeps its step's autograd graph, with its {cost}."
        held = format_bytes(self.total_bytes) + (
            f" and {self.graphs:,} graphs" if self.graphs_per_step else ""
        )
        if self.is_leak:
            return f"{sentences} It holds {held} so far.{outlook(self.steps_left, self.fills)}"
        return f"{sentences} It reaches about {held} in one pass."

    def _gain(self, step: str) -> str:
        if self.host_bytes_per_step > self.tensor_bytes_per_step:
            return f"{format_bytes(self.host_bytes_per_step)} of arrays, bytes or text {step}"
        if self.tensors_per_step <= 0:
            return f"{format_bytes(self.tensor_bytes_per_step)} {step}"
        if self.tensors_per_step > 1.25:
            return f"{self.tensors_per_step:.0f} tensors ({format_bytes(self.tensor_bytes_per_step)}) {step}"
        size = format_bytes(self.tensor_bytes_per_step / self.tensors_per_step)
        every = round(1 / self.tensors_per_step)
        return f"one {size} tensor " + (step if every == 1 else f"every {every:,} {step[2:]}s")

    def advice(self) -> str:
        if self.form == "cycle":
            return (
                "Break the cycle: hold the back reference with `weakref`, or set it to None after each step."
            )
        if self.form == "graph" or self.graphs_per_step:
            return "Keep `.item()` or `.detach()` of the value, not the tensor that has a graph."
        if self._pins_storage:
            return "Keep `.clone()` of the slice, so that the rest of its storage is freed."
        if self.is_metric and self.is_leak:
            return (
                "Call the metric's `reset()` at the end of each epoch, or give `self.log` the metric itself."
            )
        if "hook" in self.scope.lower() and self.is_leak:
            return "Remove the hook once you have what you need, or have it overwrite its last output."
        if not self.is_leak:
            return "If that is too much, reduce each step's values as they come, or keep them on disk."
        if self.form == "tensor":
            return f"Cut `{self.holder}` to a fixed length, or start it afresh in each epoch."
        return f"Clear `{self.holder}` once it is used, or bound it with `collections.deque(maxlen=...)`."


def outlook(steps_left: float | None, device: str | None) -> str:
    """A sentence with a space before it, or nothing if memory would last for any run."""
    if steps_left is None or steps_left > 1e7:
        return ""
    place = "host memory" if device in (None, "cpu") else device
    return f" At this rate {place} is full in about {float(f'{steps_left:.2g}'):,.0f} steps."


def holders(notes: list[Row]) -> list[Holder]:
    """The last word on each holder in each fit, from one rank's notes."""
    names = [field.name for field in fields(Holder)]
    last = {}
    for note in notes:
        if note["kind"] == "holder":
            holder = Holder(**{name: note[name] for name in names if name in note})
            last[holder.fit, holder.holder, holder.scope] = holder
    return list(last.values())
