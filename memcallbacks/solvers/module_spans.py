"""The spans of module calls that can be recomputed, and what each holds, rebuilds and costs."""

from collections.abc import Iterator
from math import isqrt

from memcallbacks.solvers.pieces import ModuleSpan, Piece, Problem, first_unpack
from memcallbacks.solvers.step import ModuleCall, Step

_CALL_SECONDS = 2e-5  # recording a call is not free, so of two equal spans the shorter one wins
_MAX_SPANS = 5000  # per run of calls; a longer run gets its long spans on a coarser grid


def module_problem(step: Step) -> Problem:
    runs = list(_runs(step, step.calls))
    spans = [piece for run in runs for piece in _spans(step, run)]
    return Problem(step, spans, capped=any(_grid(len(run)) > 1 for run in runs))


def _runs(step: Step, calls: list[ModuleCall]) -> Iterator[list[ModuleCall]]:
    """At every depth, the longest runs of calls that have no loose operator between them."""
    run: list[ModuleCall] = []
    for call in _members(step, calls):
        yield from _runs(step, call.children)
        last = run[-1] if run else None
        if last and (call.refusal or call.unit != last.unit or not _adjoin(step, _end(last), _start(call))):
            yield run
            run = []
        if not call.refusal:
            run.append(call)
    if run:
        yield run


def _members(step: Step, calls: list[ModuleCall]) -> Iterator[ModuleCall]:
    """Put its children in the place of a mere container, so that a span may begin or end inside it."""
    for call in calls:
        ends = [_start(call), *map(_end, call.children)]
        starts = [*map(_start, call.children), _end(call)]
        is_container = call.children and all(_adjoin(step, *gap) for gap in zip(ends, starts, strict=True))
        if is_container and not any(child.refusal for child in call.children):
            yield from _members(step, call.children)
        else:
            yield call


def _start(call: ModuleCall) -> tuple[int, int]:
    return call.start, call.nodes[0]


def _end(call: ModuleCall) -> tuple[int, int]:
    return call.end, call.nodes[1]


def _adjoin(step: Step, before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Whether no block and no autograd node is made between two moments."""
    return before[1] == after[1] and not step.size[before[0] : after[0]].any()


def _grid(n_calls: int) -> int:
    return -(-n_calls // isqrt(2 * _MAX_SPANS))


def _spans(step: Step, run: list[ModuleCall]) -> Iterator[Piece]:
    grid = _grid(len(run))
    for first in range(len(run)):
        made: set[int | None] = set()
        kept: set[int] = set()
        last_use: dict[int, int] = {}
        for last in range(first, len(run)):
            call = run[last]
            given = [value for value in call.inputs if value.token is None or value.token not in made]
            if any(value.overwritten for value in given):
                break
            if any(call.start <= tick < call.end for tick in step.fixed_saves):
                break
            kept.update(value.block for value in given)
            made.update(value.token for value in call.outputs)
            last_use.update((value.block, call.end) for value in (*call.inputs, *call.outputs))
            if last - first >= max(4, grid) and (first % grid or (last + 1) % grid):
                continue
            if piece := _piece(step, run[first : last + 1], kept, last_use):
                yield piece


def _piece(step: Step, calls: list[ModuleCall], kept: set[int], last_use: dict[int, int]) -> Piece | None:
    start, end = calls[0].start, calls[-1].end
    saves = step.saves_in(start, end)
    replayed = first_unpack(saves)
    rebuilt = [save for save in saves if save.block >= start]
    if replayed is None or not rebuilt or saves[-1].packed < calls[-1].start:
        return None

    piece = Piece(start, end, span=ModuleSpan(tuple((call.name, call.occurrence) for call in calls)))
    for block in kept:
        piece.hold(step, block, replayed + 1)
    for save in saves:
        if save.block < start:
            piece.hold(step, save.block, max(save.released, replayed + 1))
    if copied_bytes := sum(call.copied_bytes for call in calls):
        piece.own.append((start, max(save.released for save in saves), copied_bytes))

    # The replay stops at the last saved tensor, and drops a call's result after the last call that takes it.
    stop = saves[-1].packed + 1
    death = step.death[start:stop].copy()
    for block, tick in last_use.items():
        if start <= block < stop:
            death[block - start] = min(death[block - start], tick + 1)
    death[[save.block - start for save in rebuilt]] = stop
    piece.rebuild(step, rebuilt, replayed, int(step.levels(start, stop, death).max()))
    piece.seconds = float(step.seconds[stop - 1] - step.seconds[start]) + _CALL_SECONDS * len(calls)
    return piece
