"""The memory model: a forward pass is cut into segments, each either kept as it is or recomputed.

    level = floor + held + own

`floor` is what is alive whatever the plan. A block is `held` from the moment Python lets go of it until the
last segment that needs it is done, and counts once however many do. `own` is what a recomputed segment makes.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from memcallbacks.planning.search.costs import Costs
from memcallbacks.planning.search.step import Save, StepProfile

_RANDOM_STATE_BYTES = 5056  # a span reads the CPU generator's state, which comes as a passing tensor
_SECONDS_FOR_ALL_FLOPS = 1e6  # more than any step takes, and few enough for a float to keep the microseconds


class ModuleSpan(NamedTuple):
    """Consecutive module calls that are run again, each as its name and occurrence."""

    calls: tuple[tuple[str, int], ...]

    @property
    def names(self) -> tuple[str, ...]:
        """The modules that it is known by."""
        return tuple(name for name, _ in self._ends)

    @property
    def _ends(self) -> tuple[tuple[str, int], ...]:
        return self.calls if len(self.calls) == 1 else (self.calls[0], self.calls[-1])

    def text(self, *names: str) -> str:
        """How it reads with these in place of its `names`."""
        return " to ".join(names)

    def __str__(self) -> str:
        return self.text(*(f"{name} (call {n + 1})" if n else name for name, n in self._ends))


class OpSpan(NamedTuple):
    """The autograd nodes `first` to `last` of a module call. Of their `ops`, `redone` are run again."""

    scope: tuple[str, int]
    first: int
    last: int
    ops: tuple[str, ...]
    redone: tuple[str, ...]
    module: str = ""  # the innermost one at its last node, which saves what is rebuilt
    kept: tuple[int, ...] = ()  # the places among `ops` of those whose results are kept, as if older

    @property
    def calls(self) -> tuple[tuple[str, int], ...]:
        return (self.scope,)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.module,)

    def text(self, *names: str) -> str:
        counts = Counter(name.removeprefix("aten::") for name in self.redone)
        ops = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
        return f"{ops} for {names[0] or 'the model'}"

    def __str__(self) -> str:
        return self.text(self.module or f"node {self.last} of the model")


PlanSpan = ModuleSpan | OpSpan


class Toll(NamedTuple):
    """Time that a plan pays once, however many of the spans that share it are chosen."""

    until: int  # they all start before this tick
    seconds: float


@dataclass(eq=False)
class Segment:
    """The forward ticks from `start` to `end`, and what they cost. Without a span, nothing is redone."""

    start: int
    end: int
    holds: dict[int, int] = field(default_factory=dict)  # block: the tick at which it is let go
    own: list[tuple[int, int, int]] = field(default_factory=list)  # from, until, bytes
    seconds: float = 0.0
    span: PlanSpan | None = None
    toll: Toll | None = None
    flops: float = 0.0  # the share of forward's that is redone, if they were counted

    @property
    def cost(self) -> float:
        """What the search minimises: FLOPs, and among equal ones the time."""
        return self.flops * _SECONDS_FOR_ALL_FLOPS + self.seconds

    def hold(self, step: StepProfile, block: int, until: int) -> None:
        if step.can_hold(block):
            self.holds[block] = max(until, self.holds.get(block, 0))

    def rebuild(self, step: StepProfile, costs: Costs, saves: list[Save], at: int, peak_bytes: int) -> None:
        """Count a replay at that tick, the saved blocks that it leaves behind, and both checksums of each."""
        checked_bytes = 2 * int(step.size[[save.block for save in saves]].sum())
        self.seconds += costs.span + costs.rebuilt * len(saves) + step.checksum_s_per_byte * checked_bytes
        released: dict[int, int] = {}
        for save in saves:
            released[save.block] = max(save.released, released.get(save.block, 0))
        self.own.append((self.start, self.end, _RANDOM_STATE_BYTES))
        self.own.append((at, at + 1, peak_bytes + _RANDOM_STATE_BYTES))
        self.own += [(at + 1, end, int(step.size[block])) for block, end in released.items() if end > at]


def seconds_of(segments: Sequence[Segment]) -> float:
    """The time that a plan adds to a step."""
    tolls = dict.fromkeys(segment.toll for segment in segments)
    return sum(segment.seconds for segment in segments) + sum(toll.seconds for toll in tolls if toll)


def first_unpack(saves: Iterable[Save]) -> int | None:
    return min((save.unpacked for save in saves if save.unpacked is not None), default=None)


class Problem:
    """A step and the segments that a plan may be made of: the given spans, and plain ones between."""

    def __init__(self, step: StepProfile, spans: Iterable[Segment], *, capped: bool = False) -> None:
        self.step = step
        self.capped = capped  # whether longer spans were left out
        self.floor = step.base_bytes + step.levels(0, len(step.size)) + step.scratch
        self.size: list[int] = step.size.tolist()
        self.freed: list[int] = step.freed.tolist()

        # Moving a border past ticks at which nothing is made or saved changes no peak, and merges borders.
        busy = np.union1d(np.flatnonzero(step.size[: step.forward_end]), [*step.packed, step.forward_end])
        next_busy = busy[np.searchsorted(busy, np.arange(step.forward_end + 1))].astype(int).tolist()
        spans = list(spans)
        for segment in spans:
            segment.start, segment.end = next_busy[segment.start], next_busy[segment.end]
            segment.own = [(max(since, segment.start), until, size) for since, until, size in segment.own]
        self.borders = sorted({0, step.forward_end, *(tick for p in spans for tick in (p.start, p.end))})

        self.segments: dict[int, list[Segment]] = {}  # by start; the plain one comes first
        for start, end in pairwise(self.borders):
            self.segments[start] = [plain := Segment(start, end)]
            for save in step.saves_in(start, end):
                plain.hold(step, save.block, save.released)
        for segment in spans:
            self.segments[segment.start].append(segment)

        # Backward visits segments in reverse. It is done with all that follows a border when it first needs
        # something that was saved before it.
        needed = [save.released if save.unpacked is None else save.unpacked for save in step.saves]
        first_needed = np.minimum.accumulate([len(step.size), *needed])
        self.done = {tick: int(first_needed[np.searchsorted(step.packed, tick)]) for tick in self.borders}
        self.done[step.forward_end] = step.forward_end

    def plain(self) -> list[Segment]:
        return [segments[0] for segments in self.segments.values()]

    def levels(self, segments: Sequence[Segment], start: int, end: int) -> np.ndarray:
        """The level at each of these ticks if nothing but these segments held memory."""
        holds = segments[0].holds if len(segments) == 1 else _merged_holds(segments)
        stretches = [(self.freed[block], until, self.size[block]) for block, until in holds.items()]
        stretches += [stretch for segment in segments for stretch in segment.own]
        change = np.zeros(end - start + 1, dtype=np.int64)
        for since, until, size in stretches:
            if since < until and since < end and until > start:
                change[max(since - start, 0)] += size
                change[min(until, end) - start] -= size
        return self.floor[start:end] + np.cumsum(change[:-1])

    def peak(self, segments: Sequence[Segment]) -> int:
        """Simulate a whole step under a plan."""
        return int(self.levels(segments, 0, len(self.floor)).max())

    def savings(self, segments: Sequence[Segment]) -> list[int]:
        """How much less each span of a plan keeps for backward. They add up to the fall at forward's end.

        A block that is dropped counts for the first segment that would have kept it. One that only a
        replay needs counts against the first that keeps it, and so do a replay's own copies.
        """
        end, starts = self.step.forward_end, [segment.start for segment in segments]
        saved = [-sum(n for since, until, n in each.own if since < end < until) for each in segments]
        before, after = _first_holders(self.plain(), end), _first_holders(segments, end)
        for holders, others, sign in ((before, after, 1), (after, before, -1)):
            for block in holders.keys() - others.keys():
                saved[bisect_right(starts, holders[block]) - 1] += sign * self.size[block]
        return [size for size, segment in zip(saved, segments, strict=True) if segment.span]


def _first_holders(segments: Sequence[Segment], tick: int) -> dict[int, int]:
    """For each block that is held at that tick, the start of the first segment that holds it."""
    return {b: each.start for each in reversed(segments) for b, until in each.holds.items() if until > tick}


def _merged_holds(segments: Sequence[Segment]) -> dict[int, int]:
    holds: dict[int, int] = {}
    for segment in segments:
        for block, until in segment.holds.items():
            holds[block] = max(until, holds.get(block, 0))
    return holds
