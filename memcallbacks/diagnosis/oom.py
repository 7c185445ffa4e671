"""Explains an out-of-memory error from the note that was taken as it passed."""

import textwrap
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pandas as pd

from memcallbacks.diagnosis.holders import advice_for, growths, message_for
from memcallbacks.store.notes import LiveStorage, Note, Oom, OomFacts, only
from memcallbacks.store.run_data import RunData, to_frame
from memcallbacks.store.schema import log_table
from memcallbacks.units import format_bytes, short_source

_WIDTH = 80
_SHOWN_TENSORS = 6
_LARGE_SHARE = 0.2  # of what was alive: a smaller category gets no advice
_VERDICTS = {
    "request": "This one request is larger than the device could ever grant.",
    "fragmentation": "Fragmentation is at fault: the allocator holds enough free memory, but in pieces.",
    "outside": "Memory outside torch's allocator is at fault: other processes, or the driver's libraries.",
    "use": "Real use is at fault, not fragmentation.",
}
_CAUSE_ADVICE = {
    "request": "Check the shapes at that line: a broadcast, or a size that is squared, makes such requests. "
    "If they are right, use a smaller batch or work in chunks.",
    "fragmentation": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and pad batches to a "
    "few fixed shapes.",
    "outside": "See with nvidia-smi what else runs on this device, and that each rank uses only its own.",
}
_WEIGHTS_ADVICE = "The model itself is too large: use 16-bit weights, freeze layers, or shard it with FSDP."
_CACHE_ADVICE = (
    "Torch's cache holds {} that libraries cannot use. Leave them room with "
    "`set_per_process_memory_fraction(0.9)`, or call `empty_cache()` before that line."
)
_FOREACH_ADVICE = "Pass `foreach=False` or `fused=True` to the optimizer, for fewer temporaries."
_CATEGORY_ADVICE = {
    "activation": "Use a smaller batch with gradient accumulation, or mixed precision; or recompute "
    "activations with `memcallbacks.plan_checkpoints`.",
    "optimizer": "Use an optimizer with less state, or shard it with ZeroRedundancyOptimizer or FSDP.",
    "parameter": _WEIGHTS_ADVICE,
    "gradient": _WEIGHTS_ADVICE,
    "input": "Use a smaller batch with gradient accumulation, and keep the rest of the data off the device.",
    "other": "Much of it is no part of the model or the step. Delete those tensors, or move them away.",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class OutOfMemory(OomFacts):
    """An out-of-memory error. It prints as the whole explanation. What is unknown is None.

    `step` is None if it happened between steps. `cause` is "use", "request" (one that could never fit),
    "fragmentation" or "outside" (memory that torch's allocator does not hold). `breakdown` has the
    categories of what was alive, and `tensors` the largest storages. `snapshot` names a file in the rank's
    folder. `moved_bytes` is the size of a model that ran out as it was moved.
    """

    global_rank: int = 0
    cause: str = "use"
    advice: tuple[str, ...] = ()
    breakdown: pd.DataFrame = field(default_factory=pd.DataFrame)
    tensors: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __str__(self) -> str:
        lines = [_wrapped(headline(self)), _wrapped(self._levels()), _wrapped(_VERDICTS[self.cause])]
        if len(self.breakdown):
            sizes = zip(self.breakdown["category"], self.breakdown["size_bytes"], strict=True)
            shares = (f"{category} {format_bytes(size)}" for category, size in sizes)
            lines.append(_wrapped(f"Alive: {', '.join(shares)}."))
        if len(self.tensors):
            largest = self.tensors.head(_SHOWN_TENSORS).to_dict("records")
            lines += ["Largest tensors:", *map(_tensor_line, largest)]
        lines += ["What to try:", *(_wrapped(tip, "  - ") for tip in self.advice)]
        if self.snapshot:
            lines.append(_wrapped(f"The allocator's snapshot is {self.snapshot}, in this rank's folder."))
        return "\n".join(line for line in lines if line)

    __repr__ = __str__

    def _levels(self) -> str:
        levels = {
            "allocated": self.allocated_bytes,
            "reserved": None if self.device == "cpu" else self.reserved_bytes,
            "process RSS": self.rss_bytes if self.device == "cpu" else None,
            "free": self.free_bytes,
            "capacity": self.capacity_bytes,
        }
        known = [f"{name} {format_bytes(size)}" for name, size in levels.items() if size is not None]
        return f"Levels: {', '.join(known)}." if known else ""


def headline(report: OutOfMemory) -> str:
    rank = f" of rank {report.global_rank}" if report.global_rank else ""
    parts = [f"Out of memory on {report.device or 'an unknown device'}{rank} "]
    if report.moved_bytes is not None:
        parts.append(f"while moving a model of {format_bytes(report.moved_bytes)}")
    else:
        parts.append("between steps" if report.step is None else f"in step {report.step}")
        parts.append(f" ({report.stage})" if report.stage else "")
    parts.append(f", during {report.phase}" if report.phase not in (None, "other") else "")
    place = " of ".join(filter(None, [report.op, report.module and f"module {report.module}"]))
    parts.append(f", in {place}" if place else "")
    parts.append(f" at {short_source(report.source)}" if report.source else "")
    asked = report.requested_bytes
    return "".join(parts) + ("." if asked is None else f": it asked for {format_bytes(asked)}.")


def _wrapped(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=" " * len(bullet), break_long_words=False
    )


def _tensor_line(row: dict[Any, Any]) -> str:
    text = {key: value for key, value in row.items() if isinstance(value, str)}
    shape = "" if row["tensor_shape"] is None else f"{text.get('dtype', '')}{list(row['tensor_shape'])}"
    name = text.get("tensor") or " of ".join(filter(None, [text.get("op"), text.get("module")]))
    source = f"at {short_source(text['source'])}" if "source" in text else ""
    described = " ".join(filter(None, [name, shape, source]))
    return f"  {format_bytes(row['size_bytes']):>10}  {text.get('category', ''):<10}  {described}".rstrip()


def oom(run: RunData) -> OutOfMemory | None:
    """The earliest error, over all ranks, that training did not go on from."""
    found = []
    for rank in run.ranks():
        notes = run.notes(rank)
        if fatal := split_errors(run, rank, notes)[1]:
            found.append((fatal.time_s, rank, fatal, notes))
    if not found:
        return None
    _, rank, fatal, notes = min(found, key=lambda each: each[:2])
    return explain(fatal, rank, notes)


def split_errors(run: RunData, rank: int, notes: list[Note]) -> tuple[list[Oom], Oom | None]:
    """The rank's errors that later steps followed, and the last one if none did."""
    errors = only(Oom, notes)
    if not errors:
        return [], None
    steps = run.log("steps", rank, ["step"])["step"]
    went_on = len(steps) and (steps[-1].as_py() or 0) >= errors[-1].next_step
    return (errors, None) if went_on else (errors[:-1], errors[-1])


def explain(error: Oom, rank: int, notes: list[Note]) -> OutOfMemory:
    """The report on an error, which is one of the rank's `notes`."""
    sizes = sorted((pair for pair in error.breakdown.items() if pair[1]), key=lambda pair: -pair[1])
    cause = _cause(error)
    return OutOfMemory(
        **{each.name: getattr(error, each.name) for each in fields(OomFacts)},
        global_rank=rank,
        cause=cause,
        advice=tuple(_advice(error, cause, notes)),
        breakdown=pd.DataFrame(sizes, columns=["category", "size_bytes"]).astype({"size_bytes": "Int64"}),
        tensors=to_frame(log_table("storages", error.tensors).select(list(LiveStorage.__annotations__))),
    )


def _cause(error: Oom) -> str:
    requested, allocated, reserved = error.requested_bytes, error.allocated_bytes, error.reserved_bytes
    free, capacity = error.free_bytes, error.capacity_bytes
    if error.stated_cause == "request" or (requested and capacity and requested > capacity):
        return "request"
    if error.stated_cause == "outside":  # unless tensors left the library no room
        return "use" if allocated and capacity and allocated > 0.75 * capacity else "outside"
    if error.device == "cpu" or requested is None or allocated is None or reserved is None:
        return "use"
    # A full device always has some slack in its cache, and a context: only large ones are at fault.
    if reserved - allocated >= max(requested, 0.05 * reserved):
        return "fragmentation"
    if capacity and free is not None and capacity - free - reserved >= max(requested, 0.25 * capacity):
        return "outside"
    return "use"


def _advice(error: Oom, cause: str, notes: list[Note]) -> list[str]:
    leaks = _leak_advice(error, notes)
    if cause == "request":
        return [_CAUSE_ADVICE[cause] if error.moved_bytes is None else _WEIGHTS_ADVICE, *leaks]
    tips = [_CAUSE_ADVICE[cause], *leaks] if cause in _CAUSE_ADVICE else [*leaks]
    cached = (error.reserved_bytes or 0) - (error.allocated_bytes or 0)
    if error.stated_cause == "outside" and error.capacity_bytes and cached >= 0.05 * error.capacity_bytes:
        tips.insert(0, _CACHE_ADVICE.format(format_bytes(cached)))
    if error.builds_graph and error.stage not in (None, "train"):
        tips.append("This stage builds a graph for a backward pass. Run it under `torch.no_grad()`.")
    requested, in_optimizer = error.requested_bytes or 0, error.phase == "optimizer"
    if in_optimizer and error.breakdown.get("temporary", 0) >= requested / 2:
        tips.append(_FOREACH_ADVICE)
    if error.moved_bytes is None and requested > (error.allocated_bytes or float("inf")):
        tips.append("The request is larger than all that was alive. Check its shapes, or work in chunks.")
    explained = "other" if leaks else None
    tips += [_CATEGORY_ADVICE[name] for name in _largest(error) if name != explained]
    if in_optimizer:
        tips.append(_FOREACH_ADVICE)
    return list(dict.fromkeys(tips)) or [_CATEGORY_ADVICE["activation"]]


def _leak_advice(error: Oom, notes: list[Note]) -> list[str]:
    """The leaks that hold a tenth of the memory or more, without their forecasts of when it runs out."""
    leaks = (
        replace(each, steps_left=None) for each in growths(notes) if each.is_leak and each.fit == error.fit
    )
    large = (each for each in leaks if each.total_bytes >= 0.1 * (error.allocated_bytes or 0))
    return [f"Stop the leak. {message_for(each)} {advice_for(each)}" for each in large]


def _largest(error: Oom) -> list[str]:
    """The two largest categories, if they are worth advice. A model that was being moved counts in full."""
    sizes = {**error.breakdown, "parameter": max(error.breakdown.get("parameter", 0), error.moved_bytes or 0)}
    large = [name for name in sizes if sizes[name] > _LARGE_SHARE * sum(sizes.values())]
    return [name for name in sorted(large, key=lambda name: -sizes[name])[:2] if name in _CATEGORY_ADVICE]
