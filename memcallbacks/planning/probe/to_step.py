"""Joins what the probe's passes saw with the allocator's events, into a plain `StepProfile`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import nn

from memcallbacks.events.model import Kind, Trace
from memcallbacks.planning.probe.marks import Mark, Marker, pace
from memcallbacks.planning.probe.observers import CallObserver, Inspector, Observer, OpObserver, SeenCall
from memcallbacks.planning.recompute.safety import COMMUNICATES, unit_of
from memcallbacks.planning.search.slack import REDUCTION
from memcallbacks.planning.search.step import (
    NO_BLOCK,
    ModuleCall,
    Node,
    Reduction,
    Save,
    Scope,
    StepProfile,
    Value,
)


@dataclass
class Saved:
    """The marks in the life of one saved tensor."""

    packed: Mark
    unpacked: Mark | None = None
    released: Mark | None = None  # only if that was during backward
    early: bool = False  # the forward pass itself unpacked it
    survived: bool = False  # something else held its storage until it was released
    rewritten: bool = False  # filled in after it was saved, as RReLU's noise is


class Pass(NamedTuple):
    """The marks of one pass."""

    marks: list[Mark]  # of the forward pass, from its start to its end
    end: Mark
    saves: list[Saved]


class Passes(NamedTuple):
    """All that the probe saw."""

    inspector: Observer
    observer: Observer
    warm_up: Pass
    timed: Pass
    measured: Pass


class Timing(NamedTuple):
    """What a step takes when nothing watches it."""

    forward_s: float
    rest_s: float  # backward and the optimizer
    checksum_s_per_byte: float
    pace: float


def assemble(
    model: nn.Module,
    passes: Passes,
    marker: Marker,
    trace: Trace,
    base_bytes: int,
    timing: Timing | None = None,
) -> StepProfile:
    measured = passes.measured
    times, size, requested, freed = marker.place(trace.allocations)
    start, end = measured.marks[0].tick, measured.end.tick + 1
    unholdable = set()
    for saved in measured.saves:
        if saved.released and (block := saved.packed.blocks[0]) != NO_BLOCK:
            if saved.survived and freed[block] <= saved.released.tick:
                # FSDP frees a gathered parameter although autograd has saved it. Holding it costs nothing.
                unholdable.add(block)
            elif block < start or freed[block] > measured.marks[-1].tick:
                freed[block] = max(freed[block], saved.released.tick + 1)  # no plan could drop it

    # Older blocks that die in this step, such as the last step's gradients, get the first ticks.
    older = np.flatnonzero((size[:start] > 0) & (freed[:start] > start) & (freed[:start] < end))
    ticks = np.append(older, np.arange(start, end))
    reader = _Reader(start, len(older), unholdable)
    marks = marker.marks[measured.marks[0].index : measured.end.index + 1]
    spent, flops = np.zeros((2, len(ticks)))
    # Of two timings of the same work, the shorter is the less disturbed.
    spent[[reader.tick(mark) for mark in marks[1:]]] = [mark.seconds for mark in marks[1:]]
    for mark, twin in zip(measured.marks[1:], passes.timed.marks[1:], strict=True):
        spent[reader.tick(mark)] = min(mark.seconds, twin.seconds)
        flops[reader.tick(mark)] = twin.flops - passes.timed.marks[0].flops

    step = StepProfile(
        base_bytes=base_bytes + int(size[:start][freed[:start] >= end].sum()),
        size=size[ticks],
        freed=np.minimum(freed[ticks], end) + reader.shift,
        seconds=_plain_times(spent, reader.tick(measured.marks[-1]), timing).cumsum(),
        watched_seconds=spent,
        flops=np.maximum.accumulate(flops) / max(flops.max(), 1),
        pace=timing.pace if timing else pace(),
        checksum_s_per_byte=timing.checksum_s_per_byte if timing else 0,
        marks=np.array([reader.tick(mark) for mark in marks]),
        forward_end=reader.tick(measured.marks[-1]),
        saves=[reader.save(saved, saved.released) for saved in measured.saves if saved.released],
        fixed_saves=[
            reader.tick(saved.packed)
            for saved, twin in zip(measured.saves, passes.warm_up.saves, strict=True)
            if saved.early or (twin.rewritten and saved.packed.blocks[0] >= start)
        ],
    )
    if marker.device.type == "cuda":
        step.requested = requested[ticks]
        step.reductions = _reductions(trace, times[ticks], step)
    observer = passes.observer
    if isinstance(observer, CallObserver) and isinstance(passes.inspector, Inspector):
        talks = [span.start for span in trace.spans if span.kind is Kind.OP and "c10d" in span.name]
        step.calls = [reader.call(seen, model, passes.inspector, talks) for seen in observer.calls]
    elif isinstance(observer, OpObserver):
        step.storage_blocks = [reader.block(mark.blocks[place]) for mark, place in observer.storage_marks]
        for scope in observer.scopes:
            step.scopes.append(Scope(*scope.call, [], reader.tick(scope.end)))
            for mark, module, seen_ops in scope.nodes:
                ops = [replace(op, start=reader.tick(a), end=reader.tick(b)) for op, a, b in seen_ops]
                step.scopes[-1].nodes.append(Node(reader.tick(mark), module, ops))
    return step


def _plain_times(spent: np.ndarray, forward_end: int, timing: Timing | None) -> np.ndarray:
    if timing is None:
        return spent
    forward, rest = np.split(spent, [forward_end + 1])
    return np.append(_shortened(forward, timing.forward_s), _shortened(rest, timing.rest_s))


def _shortened(spent: np.ndarray, total: float) -> np.ndarray:
    """Times that add up to at most `total`. Watching adds about as much to each, so each loses as much."""
    longest = np.sort(spent)[::-1]
    cut = ((np.cumsum(longest) - total) / np.arange(1, len(spent) + 1)).max(initial=0)
    return np.maximum(spent - cut, 0)


def _reductions(trace: Trace, times: np.ndarray, step: StepProfile) -> list[Reduction]:
    """The sums that follow the forward pass. What one frees again itself is its scratch."""
    found = []
    for span in trace.spans:
        if span.kind is Kind.OP and span.name == REDUCTION and span.start > times[step.forward_end]:
            first, end = np.searchsorted(times, (span.start, span.end)).tolist()
            if first < end:
                found.append(
                    Reduction(first, [tick for tick in range(first + 1, end) if step.freed[tick] <= end])
                )
    return found


class _Reader:
    """Renumbers ticks from those of the whole recording to those of the measured step."""

    def __init__(self, start: int, n_older: int, unholdable: set[int]) -> None:
        self.start, self.shift, self.unholdable = start, n_older - start, unholdable

    def tick(self, mark: Mark) -> int:
        return mark.tick + self.shift

    def block(self, block: int) -> int:
        return NO_BLOCK if block < self.start or block in self.unholdable else block + self.shift

    def save(self, saved: Saved, released: Mark) -> Save:
        unpacked = self.tick(saved.unpacked) if saved.unpacked else None
        block = self.block(saved.packed.blocks[0])
        return Save(block, self.tick(saved.packed), unpacked, self.tick(released))

    def call(self, seen: SeenCall, model: nn.Module, inspector: Inspector, talks: list[int]) -> ModuleCall:
        name, refusal = seen.call[0], inspector.refusals.get(seen.call)
        if not name:
            refusal = "it is the whole model"
        elif seen.call not in inspector.overwritten:
            refusal = "it is not called in every step"
        elif not refusal and any(seen.start.time < time < seen.end.time for time in talks):
            refusal = COMMUNICATES
        overwritten = [*inspector.overwritten.get(seen.call, ()), *(False for _ in seen.inputs)]
        return ModuleCall(
            *seen.call,
            start=self.tick(seen.start),
            end=self.tick(seen.end),
            nodes=(seen.first_node, seen.last_node),
            inputs=[*map(Value, seen.inputs, map(self.block, seen.start.blocks), overwritten)],
            outputs=[*map(Value, seen.outputs, map(self.block, seen.end.blocks))],
            copied_bytes=seen.copied_bytes,
            n_modules=len([*model.get_submodule(name).modules()]),
            unit=unit_of(model, name),
            refusal=refusal,
            children=[self.call(child, model, inspector, talks) for child in seen.children],
        )
