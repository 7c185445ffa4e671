"""The dynamic programme that finds, for every peak, the cheapest plan.

Backward visits segments in reverse, so those before a border affect those after it only by the bytes that
they hold. Most of these bytes just lift all that follows. The rest are blocks that Python still uses at the
border, which a later segment may hold too at no further cost: that set is the *state*,
together with the toll that has been paid, if later spans share it.

A pass from the start lists the states that can be reached. A pass from the end then gives each state its
frontier: the plans for the rest of the step that no other beats on both peak and cost.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memcallbacks import progress
from memcallbacks.planning.search.problem import Problem, Segment, Toll, seconds_of

_MAX_MOVES = 600_000  # about this many moves are explored, which sets the most states at a border
_MAX_WORK = 30_000_000  # moves times frontier points, which sets the most points on a frontier


_Key = tuple[frozenset[int], Toll | None]  # of a state


class _Move(NamedTuple):
    """One segment, taken from one state to the next."""

    segment: Segment
    cost: float
    need: int  # the highest level while the segment is at work, forward or backward
    lift: int  # what it adds beneath all that follows
    target: "_State"


@dataclass(eq=False)
class _State:
    """The blocks shared at a border, with the best plans for the rest of the step."""

    least_bytes: float = np.inf  # over the ways to get here; these two rank states when there are too many
    least_cost: float = np.inf
    moves: list[_Move] = field(default_factory=list)
    peaks: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    costs: np.ndarray = field(default_factory=lambda: np.empty(0))
    origins: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # in the joined frontiers


class Frontier:
    """Plans by rising peak and falling cost. The last one redoes nothing."""

    def __init__(
        self, problem: Problem, *, max_states: int | None = None, max_points: int | None = None
    ) -> None:
        self.problem = problem
        self.approximate = problem.capped
        n_segments = sum(map(len, problem.segments.values()))
        self._max_states = max_states or max(16, _MAX_MOVES // n_segments)
        self._states: dict[int, dict[_Key, _State]] = {border: {} for border in problem.borders}
        self._root = self._states[0][frozenset(), None] = _State(0, 0)

        *starts, end = problem.borders
        for border in progress.track(starts, "Searching for a plan"):
            self._explore(border)
        n_moves = sum(len(state.moves) for states in self._states.values() for state in states.values())
        self._max_points = max_points or max(128, _MAX_WORK // n_moves)
        for state in self._states[end].values():
            state.peaks, state.costs = np.zeros(1, np.int64), np.zeros(1)
        for border in progress.track(starts[::-1], "Comparing the plans"):
            for state in self._states[border].values():
                self._join(state)
        self.peaks, self.costs = self._root.peaks, self._root.costs

    @cached_property
    def seconds(self) -> np.ndarray:
        """The time that each plan adds to a step."""
        if not self.problem.step.flops.any():
            return self.costs
        return np.array([seconds_of(self.plan(point)) for point in range(len(self.peaks))])

    def plan(self, point: int) -> list[Segment]:
        state, segments = self._root, []
        while state.moves:
            point = int(state.origins[point])
            for move in state.moves:
                if point < len(move.target.peaks):
                    break
                point -= len(move.target.peaks)
            segments.append(move.segment)
            state = move.target
        return segments

    def cheapest(self, budget: int) -> list[Segment] | None:
        """The cheapest plan within a budget, checked by simulation in case backward takes another order."""
        for point in reversed(range(np.searchsorted(self.peaks, budget, side="right"))):
            if self.problem.peak(segments := self.plan(point)) <= budget:
                return segments
        return None

    def _explore(self, border: int) -> None:
        problem, size, freed = self.problem, self.problem.size, self.problem.freed
        states = self._states[border] = self._most_promising(self._states[border])
        totals = {shared: sum(size[block] for block in shared) for shared, _ in states}
        for segment in problem.segments[border]:
            end, holds = segment.end, segment.holds
            carried = [block for block, until in holds.items() if until > problem.step.forward_end]
            in_use = frozenset(block for block in carried if freed[block] > end)
            own_lift = sum(size[block] for block in carried if freed[block] <= end)
            forward_end = problem.step.forward_end
            own_lift += sum(n for since, until, n in segment.own if since < end <= forward_end < until)
            levels = _SegmentLevels(problem, segment)
            known: dict[frozenset[int], tuple[int, int, int, frozenset[int]]] = {}
            for (shared, paid), state in states.items():
                touched = frozenset([block for block in shared if freed[block] <= end or block in holds])
                if touched not in known:
                    gone = frozenset(block for block in touched if freed[block] <= end)
                    lift = own_lift + sum(size[block] for block in gone.difference(carried))
                    known[touched] = (*levels.peaks(touched), lift, gone)
                forward, backward, lift, gone = known[touched]
                toll = segment.toll or paid
                cost = segment.cost + (toll.seconds if toll and toll != paid else 0)
                following = (shared - gone) | in_use, toll if toll and toll.until > end else None
                target = self._states[end].get(following) or self._states[end].setdefault(following, _State())
                target.least_bytes = min(target.least_bytes, state.least_bytes + lift)
                target.least_cost = min(target.least_cost, state.least_cost + cost)
                need = max(forward, backward + totals[shared]) if backward else forward
                state.moves.append(_Move(segment, cost, need, lift, target))

    def _most_promising(self, states: dict[_Key, _State]) -> dict[_Key, _State]:
        """The states to go on from: half of them for the least cost, and half for the least memory."""
        if len(states) <= self._max_states:
            return states
        self.approximate = True
        size = self.problem.size
        cheapest = sorted(states, key=lambda key: states[key].least_cost)
        kept = cheapest[: (self._max_states + 1) // 2]
        rest = sorted(
            cheapest[len(kept) :],
            key=lambda key: states[key].least_bytes + sum(size[block] for block in key[0]),
        )
        return {key: states[key] for key in kept + rest[: self._max_states - len(kept)]}

    def _join(self, state: _State) -> None:
        moves = state.moves
        counts = [len(move.target.peaks) for move in moves]
        peaks = np.concatenate([move.target.peaks for move in moves])
        costs = np.concatenate([move.target.costs for move in moves])
        if not len(peaks):
            return
        peaks += np.repeat([move.lift for move in moves], counts)
        np.maximum(peaks, np.repeat([move.need for move in moves], counts), out=peaks)
        costs += np.repeat([move.cost for move in moves], counts)

        points = np.argsort(peaks, kind="stable")
        best = np.minimum.accumulate(costs[points])
        points = points[np.append(True, best[1:] < best[:-1])]
        points = points[np.append(np.diff(peaks[points]) > 0, True)]
        if len(points) > self._max_points:
            self.approximate = True
            points = points[_thinned(peaks[points], costs[points], self._max_points)]
        state.peaks, state.costs, state.origins = peaks[points], costs[points], points.astype(np.int32)


class _SegmentLevels:
    """A segment's levels during its forward and its backward ticks."""

    def __init__(self, problem: Problem, segment: Segment) -> None:
        self.problem, self.segment = problem, segment
        self.backward_start = problem.done[segment.end]
        self.forward = problem.levels([segment], segment.start, segment.end)
        self.backward = problem.levels([segment], self.backward_start, problem.done[segment.start])

    def peaks(self, shared: frozenset[int]) -> tuple[int, int]:
        """Both peaks if earlier segments hold these blocks. The backward one leaves them out altogether."""
        forward, backward = self.forward.copy(), self.backward.copy()
        for block in shared:
            size, until = self.problem.size[block], self.segment.holds.get(block, 0)
            forward[max(self.problem.freed[block], until) - self.segment.start :] += size
            backward[: max(until - self.backward_start, 0)] -= size
        return int(forward.max()), int(backward.max()) if len(backward) else 0


def _thinned(peaks: np.ndarray, costs: np.ndarray, most: int) -> np.ndarray:
    """Both ends of a frontier and, in each of equal bands of memory, the point furthest below it."""
    edges = np.linspace(peaks[0], peaks[-1] + 1, most - 1)
    bands = np.searchsorted(edges, peaks, side="right")
    excess = costs - np.interp(peaks, edges, np.interp(edges, peaks, costs))
    order = np.lexsort((excess, bands))
    return np.union1d(order[np.append(True, np.diff(bands[order]) > 0)], (0, len(peaks) - 1))
