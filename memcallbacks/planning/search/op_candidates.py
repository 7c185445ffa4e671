"""The spans of operators that can be recomputed, and what each holds, rebuilds and costs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from memcallbacks.planning.search.costs import Costs
from memcallbacks.planning.search.problem import OpSpan, Problem, Segment, Toll, first_unpack
from memcallbacks.planning.search.step import NO_BLOCK, OpCall, Scope, StepProfile

# A span is as many nodes long as keeps their number down, but may always reach across a transformer block.
_MAX_SPANS, _MIN_REACH = 8000, 32


class _Effects(Protocol):
    """The storages that an operator touches."""

    reads: list[int]
    writes: list[int]
    creates: list[int]


Op = TypeVar("Op", bound=_Effects)


def ops_that_rebuild(ops: Sequence[Op], storages: Iterable[int]) -> list[Op]:
    """Those of a span's operators that these storages depend on, in order."""
    inner = {storage for op in ops for storage in op.creates}
    wanted = set(storages)
    needed = []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.creates) or not wanted.isdisjoint(op.writes):
            needed.append(op)
            wanted.update(inner.intersection(op.reads))
    return needed[::-1]


def op_problem(step: StepProfile, costs: Costs) -> Problem:
    builder = _Builder(step, costs)
    spans = [segment for scope in step.scopes for segment in builder.spans(scope)]
    return Problem(step, spans, capped=builder.capped)


class _Builder:
    """Finds and prices the spans of one step."""

    def __init__(self, step: StepProfile, costs: Costs) -> None:
        self.step, self.costs = step, costs
        self.capped = False
        ops = [op for scope in step.scopes for node in scope.nodes for op in node.ops]
        self.reach = max(_MIN_REACH, _MAX_SPANS // (len(ops) or 1))
        self.last_write = {storage: op.start for op in ops for storage in op.writes}
        self.op_peak = {op.start: int(step.levels(op.start, op.end).max()) for op in ops}
        # A replay calls an operator from Python, as the probe did.
        self.op_seconds = {op.start: float(step.watched_seconds[op.end]) + costs.redone for op in ops}
        self.op_flops = {op.start: float(step.flops[op.end] - step.flops[op.start]) for op in ops}
        self.size = [0 if block == NO_BLOCK else int(step.size[block]) for block in step.storage_blocks]
        self.worth_keeping = self._worth_keeping(ops)

    def _worth_keeping(self, ops: list[OpCall]) -> set[int]:
        """The operators that cost FLOPs, and those that use up their results, such as a sum of products."""
        saved = {save.block for save in self.step.saves}
        last_read = {storage: op for op in ops for storage in op.reads}
        found: set[int] = set()
        results: set[int] = set()  # of those found, but only what autograd does not save anyway
        for op in ops:
            used_up = sum(self.size[each] for each in results.intersection(op.reads) if last_read[each] is op)
            is_no_larger = 0 < sum(self.size[each] for each in op.creates) <= used_up
            if not op.writes and (self.op_flops[op.start] or is_no_larger):
                found.add(op.start)
                results.update(each for each in op.creates if self.step.storage_blocks[each] not in saved)
        return found

    def spans(self, scope: Scope) -> Iterator[Segment]:
        step = self.step
        ticks = [*(node.start for node in scope.nodes), scope.end]
        # Even one span puts the whole scope under the dispatch mode and the saved-tensor hooks.
        n_passed = sum(len(node.ops) or 1 for node in scope.nodes)  # a node with none is a view
        n_saved = len(step.saves_in(ticks[0], scope.end))
        toll = Toll(scope.end, self.costs.passed * n_passed + self.costs.saved * n_saved)
        for first, first_node in enumerate(scope.nodes):
            if not any(op.creates for op in first_node.ops):
                continue
            ops: list[OpCall] = []
            length = 0
            for last in range(first, len(scope.nodes)):
                node, end = scope.nodes[last], ticks[last + 1]
                if not all(op.replayable for op in node.ops):
                    break
                if any(node.start <= tick < end for tick in step.fixed_saves):
                    break
                length += any(op.creates or op.writes for op in node.ops)  # views are free
                if length > self.reach:
                    self.capped = True
                    break
                ops += node.ops
                for kept, segment, redone in self._segments(ops, first_node.start, node.start, end):
                    names = tuple(op.name for op in ops)
                    call = scope.name, scope.occurrence
                    segment.span = OpSpan(call, first, last, names, redone, node.module, kept)
                    segment.toll = toll
                    yield segment

    def _segments(
        self, ops: list[OpCall], start: int, last_start: int, end: int
    ) -> Iterator[tuple[tuple[int, ...], Segment, tuple[str, ...]]]:
        """The span that may redo any operator and, if that costs FLOPs, the one that keeps their results."""
        last_saved = {save.block for save in self.step.saves_in(last_start, end)}
        costly = tuple(n for n, op in enumerate(ops) if op.start in self.worth_keeping)
        for kept in dict.fromkeys([(), costly]) if last_saved else ():
            recorded = [op for n, op in enumerate(ops) if n not in kept]
            made = {self.step.storage_blocks[new]: new for op in recorded for new in op.creates}
            made.pop(NO_BLOCK, None)
            # A span that ends after its last dropped tensor only adds to a shorter one.
            if not last_saved.isdisjoint(made) and (found := self._segment(recorded, made, start, end)):
                yield kept, *found
                if not found[0].flops:
                    return

    def _segment(
        self, ops: list[OpCall], made: dict[int, int], start: int, end: int
    ) -> tuple[Segment, tuple[str, ...]] | None:
        """`made` has the storage of each block that these operators create."""
        step = self.step
        saves = step.saves_in(start, end)
        dropped = [save for save in saves if save.block in made]
        targets = {made[save.block] for save in dropped}
        replayed = first_unpack(dropped)
        redone = ops_that_rebuild(ops, targets)
        if replayed is None or any(self.last_write.get(storage, 0) >= end for storage in targets):
            return None

        segment = Segment(start, end, seconds=self.costs.call * len(ops))
        inner = {storage for op in ops for storage in op.creates}
        for save in saves:
            if save.block not in made:
                segment.hold(step, save.block, save.released)
        redone_at = {op.start for op in redone}
        for op in ops:
            # Which operators a replay needs is only known once the span has ended.
            is_redone = op.start in redone_at
            until = replayed + 1 if is_redone else end
            for storage in op.reads:
                if storage in inner:
                    continue
                if storage in op.writes and (op.creates or not inner.isdisjoint(op.writes)):
                    segment.own.append((start, until, op.written_bytes // len(op.writes)))  # a copy of it
                elif is_redone and self.last_write.get(storage, 0) > op.start:
                    return None
                else:
                    segment.hold(step, step.storage_blocks[storage], until)

        segment.rebuild(step, self.costs, dropped, replayed, self._replay_peak(redone, targets))
        segment.seconds += sum(self.op_seconds[op.start] for op in redone)
        segment.flops = sum(self.op_flops[op.start] for op in redone)
        return segment, tuple(op.name for op in redone)

    def _replay_peak(self, ops: list[OpCall], targets: set[int]) -> int:
        last_use = {storage: op for op in ops for storage in (*op.reads, *op.creates)}
        alive: set[int] = set()
        level = peak = 0
        for op in ops:
            peak = max(peak, level + self.op_peak[op.start])
            alive.update(op.creates)
            alive -= {s for s in (*op.reads, *op.creates) if last_use[s] is op and s not in targets}
            level = sum(self.size[storage] for storage in alive)
        return peak
