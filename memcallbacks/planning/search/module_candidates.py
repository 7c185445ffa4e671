"""The spans of module calls that can be recomputed, and what each holds, rebuilds and costs."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from math import isqrt

from memcallbacks.planning.search.costs import Costs
from memcallbacks.planning.search.problem import ModuleSpan, Problem, Segment, first_unpack
from memcallbacks.planning.search.step import ModuleCall, StepProfile

_MAX_SPANS = 5000  # per run of calls; a longer run gets its long spans on a coarser grid

# A call, then the containers around it from the inside out: a span may call one in place of its parts.
_Member = tuple[ModuleCall, ...]


def module_problem(step: StepProfile, costs: Costs) -> Problem:
    runs = list(_runs(step, step.calls))
    spans = [segment for run in runs for calls in _spans(run) if (segment := _segment(step, costs, calls))]
    return Problem(step, spans, capped=any(_grid(len(run)) > 1 for run in runs))


def _runs(step: StepProfile, calls: list[ModuleCall]) -> Iterator[list[_Member]]:
    """At every depth, the longest runs of calls that have no loose operator between them."""
    run: list[_Member] = []
    for member in _members(step, calls):
        call, last = member[0], run[-1][0] if run else None
        yield from _runs(step, call.children)
        if last and (call.refusal or call.unit != last.unit or not _adjoin(step, _end(last), _start(call))):
            yield run
            run = []
        if not call.refusal:
            run.append(member)
    if run:
        yield run


def _members(step: StepProfile, calls: list[ModuleCall]) -> Iterator[_Member]:
    """Put its children in the place of a mere container, so that a span may begin or end inside it."""
    for call in calls:
        ends = [_start(call), *map(_end, call.children)]
        starts = [*map(_start, call.children), _end(call)]
        is_container = call.children and all(_adjoin(step, *gap) for gap in zip(ends, starts, strict=True))
        if is_container and not any(child.refusal for child in call.children):
            for member in _members(step, call.children):
                yield member if call.refusal else (*member, call)
        else:
            yield (call,)


def _start(call: ModuleCall) -> tuple[int, int]:
    return call.start, call.nodes[0]


def _end(call: ModuleCall) -> tuple[int, int]:
    return call.end, call.nodes[1]


def _adjoin(step: StepProfile, before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Whether no block and no autograd node is made between two moments."""
    return before[1] == after[1] and not step.size[before[0] : after[0]].any()


def _grid(n_calls: int) -> int:
    return -(-n_calls // isqrt(2 * _MAX_SPANS))


def _spans(run: list[_Member]) -> Iterator[list[ModuleCall]]:
    """Each stretch call by call, which frees tensors sooner, and by whole containers, which is quicker."""
    grid = _grid(len(run))
    lengths = Counter(id(call) for member in run for call in member)  # a usable container is all in one run
    for first, end in combinations(range(len(run) + 1), 2):
        if end - first > 4 and (first % grid or end % grid):
            continue
        if grid > 1 and end - first > len(run) // 3:  # too long to save much, and slow to cost
            continue
        stretch = run[first:end]
        yield [member[0] for member in stretch]
        inside = Counter(id(call) for member in stretch for call in member)
        whole = [next(c for c in reversed(member) if inside[id(c)] == lengths[id(c)]) for member in stretch]
        if len(merged := list({id(call): call for call in whole}.values())) < len(stretch):
            yield merged


def _kept_blocks(calls: list[ModuleCall]) -> set[int] | None:
    """Those of the arguments that no earlier call of the span returned; None if one gets overwritten."""
    made: set[int | None] = set()
    kept: set[int] = set()
    for call in calls:
        for value in call.inputs:
            if value.token not in made:
                if value.overwritten:
                    return None
                kept.add(value.block)
        made.update(value.token for value in call.outputs)
    return kept


def _segment(step: StepProfile, costs: Costs, calls: list[ModuleCall]) -> Segment | None:
    start, end = calls[0].start, calls[-1].end
    saves = step.saves_in(start, end)
    replayed = first_unpack(saves)
    rebuilt = [save for save in saves if save.block >= start]
    if replayed is None or not rebuilt or saves[-1].packed < calls[-1].start:
        return None
    kept = _kept_blocks(calls)
    if kept is None or any(start <= tick < end for tick in step.fixed_saves):
        return None

    segment = Segment(start, end, span=ModuleSpan(tuple((call.name, call.occurrence) for call in calls)))
    for block in kept:
        segment.hold(step, block, replayed + 1)
    for save in saves:
        if save.block < start:
            segment.hold(step, save.block, max(save.released, replayed + 1))
    if copied_bytes := sum(call.copied_bytes for call in calls):
        segment.own.append((start, max(save.released for save in saves), copied_bytes))

    # The replay stops at the last saved tensor, and drops a call's result after the last call that takes it.
    stop = saves[-1].packed + 1
    freed = step.freed[start:stop].copy()
    last_use = {value.block: call.end for call in calls for value in (*call.inputs, *call.outputs)}
    for block, tick in last_use.items():
        if start <= block < stop:
            freed[block - start] = min(freed[block - start], tick + 1)
    freed[[save.block - start for save in rebuilt]] = stop
    segment.rebuild(step, costs, rebuilt, replayed, int(step.levels(start, stop, freed).max()))
    segment.seconds += float(step.seconds[stop - 1] - step.seconds[start]) + costs.saved * len(saves)
    segment.flops = float(step.flops[stop - 1] - step.flops[start])
    segment.seconds += sum(costs.call + costs.module * call.n_modules for call in calls)
    return segment
