"""Reads the Chrome trace that `torch.profiler` exports."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from heapq import nlargest
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

from memcallbacks.errors import FormatError
from memcallbacks.events.model import Allocation, Kind, Levels, Trace
from memcallbacks.importers.files import MAX_DEPTH, MAX_DEVICES, MAX_SIZE, MAX_STEPS, WHAT_OPENS, whole
from memcallbacks.importers.profiler_spans import STEP_MARK, Clock, Event, SpanReader
from memcallbacks.importers.tables import Annotation, Imported, ImportedStep, out_of_memory_message
from memcallbacks.store.schema import StepRow
from memcallbacks.units import MIB

# c10's device types. ROCm's allocator says HIP, although its tensors say `cuda`.
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "cuda", 12: "xpu", 13: "mps"}
_LIGHTNING_BATCH = "[pl][profile]run_training_batch"
_HOST_CATEGORIES = ("cpu_op", "user_annotation", "python_function", "Operator")
_TOTAL = "Total Allocated"
_ON_THE_CPU = (
    "on the CPU a profiler counts only what was allocated while it ran, so those levels leave out older "
    "tensors such as weights."
)
_NO_TOTALS = (
    "this trace is from a torch that wrote no totals, so the levels of {} are counted from its start and "
    "leave out older tensors such as weights. Record it with a newer torch for true levels."
)


def read_profiler_trace(document: Any) -> Imported:
    header = document if isinstance(document, dict) else {"traceEvents": document}
    events = header.get("traceEvents")
    if not isinstance(events, list) or not any(isinstance(event, dict) and "ph" in event for event in events):
        raise FormatError(f"is JSON, but not a profiler trace: it has no `traceEvents`. {WHAT_OPENS}")
    memory = [event for event in events if event.get("name") == "[memory]"]
    if not memory:
        raise FormatError(
            "has no memory events: the profiler was on, but nothing was allocated. Profile a whole step."
            if header.get("profile_memory")
            else "has no memory events. Record it again with `torch.profiler.profile(profile_memory=True)`."
        )
    clock = Clock(int(min(event["ts"] for event in memory)))
    reader = SpanReader(clock)
    trace, messages, summed = _allocations(memory, clock)
    if not trace.start:
        raise FormatError("has memory events only of devices other than the CPU, CUDA, ROCm, XPU and MPS.")
    reader.read((e for e in events if e.get("cat") in _HOST_CATEGORIES and e.get("ph") == "X"), trace)
    if failed := [event["args"]["Bytes"] for event in events if event.get("name") == "[OutOfMemory]"]:
        messages["out of memory"] = out_of_memory_message(failed)

    steps = _steps(trace, reader.annotations)
    columns = {
        f"cuda:{device['id']}": StepRow(device_total_bytes=whole(device["totalGlobalMem"], "a device's size"))
        for device in header.get("deviceProperties") or ()
        if "totalGlobalMem" in device
    }
    for device in summed:
        columns[device] = columns.get(device, StepRow()) | {"peak_exact": False}
    ranks = header.get("distributedInfo") or {}
    return Imported(
        {"imported_from": "profiler trace", "sizes": "blocks"},
        [replace(step, device_columns=columns) for step in steps],
        messages,
        clock.origin_us * 1000 + int(header.get("baseTimeNanoseconds", 0)),
        whole(ranks.get("rank", 0), "the rank", highest=2**31),
    )


def _allocations(memory: list[Event], clock: Clock) -> tuple[Trace, dict[str, str], set[str]]:
    """The memory events in time order, what to tell the user, and the devices with only lower bounds."""
    by_device: dict[str, list[Event]] = defaultdict(list)
    for event in sorted(memory, key=lambda event: (event["ts"], event["args"].get("Ev Idx", 0))):
        arguments = event["args"]
        kind = _DEVICE_TYPES.get(whole(arguments["Device Type"], "a device's type"))
        if kind and arguments["Bytes"] != 0:
            index = whole(arguments["Device Id"], "a device's index", -1, MAX_DEVICES - 1)
            by_device[kind if kind == "cpu" else f"{kind}:{max(index, 0)}"].append(event)

    trace, messages, summed = Trace(), {}, set()
    for device in sorted(by_device, key=lambda name: (name == "cpu", name)):
        events = by_device[device]
        sizes = [whole(event["args"]["Bytes"], "a block's size", -MAX_SIZE) for event in events]
        if device == "cpu" or any(_TOTAL not in event["args"] for event in events):
            levels = _summed_levels(device, events, sizes)
            if device == "cpu" and trace.start and max(each.allocated or 0 for each in levels) < MIB:
                continue  # only the scalars of a program that runs on a GPU
            summed.add(device)
            messages[device] = _ON_THE_CPU if device == "cpu" else _NO_TOTALS.format(device)
        else:
            levels = _stated_levels(events, sizes)
            if [(b.allocated or 0) - (a.allocated or 0) for a, b in pairwise(levels)] != sizes:
                messages["unseen"] = (
                    f"a thread that the profiler did not follow also used {device}. Levels include its "
                    "blocks; the sizes of ops and tensors do not."
                )
        trace.start[device] = levels[0]
        trace.allocations += [
            Allocation(clock(event["ts"]), clock.thread(event), device, address, size, after)
            for event, address, size, after in zip(
                events, _addresses(events, sizes), sizes, levels[1:], strict=True
            )
        ]
    trace.allocations.sort(key=itemgetter(0))
    return trace, messages, summed


def _stated_levels(events: list[Event], sizes: list[int]) -> list[Levels]:
    """The allocator's own totals: before the first event, and after each."""
    levels = [
        Levels(whole(each[_TOTAL], "a total"), None, whole(each["Total Reserved"], "a total"))
        for each in map(itemgetter("args"), events)
    ]
    # If the first event is an allocation, it may have had to reserve more.
    reserved = levels[0].reserved if sizes[0] < 0 else None
    return [Levels(max((levels[0].allocated or 0) - sizes[0], 0), None, reserved), *levels]


def _summed_levels(device: str, events: list[Event], sizes: list[int]) -> list[Levels]:
    """The same from the sizes, where there are no totals. On the CPU, shared memory's events have none."""
    if _TOTAL in (first := events[0]["args"]):
        start = whole(first[_TOTAL], "a total") - sizes[0]
    else:  # all that is known to be older is what the trace frees
        start = -min(accumulate(sizes))
    sums = accumulate(sizes, lambda level, size: max(level + size, 0), initial=max(start, 0))
    return [Levels(level, level, level) if device == "cpu" else Levels(level) for level in sums]


def _addresses(events: list[Event], sizes: list[int]) -> list[int]:
    """Each event's block. The oldest traces do not say, so a free is taken for the newest one of its size."""
    if all("Addr" in event["args"] for event in events):
        return [whole(event["args"]["Addr"], "an address", -(2**63), 2**64) for event in events]
    addresses = list(range(len(sizes)))
    alive: dict[int, list[int]] = defaultdict(list)
    for index, size in enumerate(sizes):
        if size > 0:
            alive[size].append(index)
        elif alive[-size]:
            addresses[index] = alive[-size].pop()
    return addresses


def _steps(trace: Trace, annotations: list[Annotation]) -> list[ImportedStep]:
    """Cut the trace into steps. Each lasts until the next one begins, so that no event is left out."""
    marks = sorted(each for each in annotations if each.name.startswith(STEP_MARK))
    if len(marks) > MAX_STEPS:
        raise FormatError(f"is past the limit of {MAX_STEPS:,} steps. Record fewer.")
    steps = [
        ImportedStep(Trace(), start, end, columns={"global_step": int(name.removeprefix(STEP_MARK))})
        for start, end, name in marks
    ]
    if not steps:
        start = min([trace.allocations[0].time, *(span.start for span in trace.spans)])
        end = max([trace.allocations[-1].time, *(span.end for span in trace.spans)])
        steps = [ImportedStep(Trace(), start, end)]
    _rejoin_forward_passes(steps, annotations)
    cuts = [step.start for step in steps[1:]]
    for event in trace.allocations:
        steps[bisect_right(cuts, event.time)].trace.allocations.append(event)
    for span in trace.spans:
        steps[bisect_right(cuts, span.start)].trace.spans.append(span)
    # The function with the loop outlasts its first step, and older torch has no other source for its ops.
    sources = (span for span in trace.spans if span.kind is Kind.SOURCE)
    for span in nlargest(MAX_DEPTH, sources, key=lambda span: span.end - span.start):
        for step in steps[bisect_right(cuts, span.start) + 1 : bisect_right(cuts, span.end) + 1]:
            step.trace.spans.append(span)
    for seen in trace.tensors:
        steps[bisect_right(cuts, seen.time - 1)].trace.tensors.append(seen)
    for annotation in annotations:
        steps[bisect_right(cuts, annotation.start)].annotations.append(annotation)
    levels = dict(trace.start)
    for step in steps:
        step.trace.start = dict(levels)
        levels.update({event.device: event.levels for event in step.trace.allocations})
    return steps


def _rejoin_forward_passes(steps: list[ImportedStep], annotations: list[Annotation]) -> None:
    """Move each step's start back to its batch's. Lightning marks it between forward and backward."""
    batches = sorted(each for each in annotations if each.name == _LIGHTNING_BATCH)
    for earlier, later in pairwise(steps):
        begun = bisect_right(batches, later.start, key=itemgetter(0))
        if begun and earlier.start < batches[begun - 1].start and later.start < batches[begun - 1].end:
            earlier.end = later.start = batches[begun - 1].start
