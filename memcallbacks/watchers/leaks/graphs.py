"""How many steps' autograd graphs a tensor keeps."""

import heapq
from bisect import bisect_right
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from memcallbacks.capture.torch_private import nodes_made

_MOST_STEPS = 512
_PATIENCE = 48  # nodes in a row that lead to no older step: a running total's last value is only a few away
_UNNUMBERED = 2**63  # the nodes that accumulate gradients


class Reach(NamedTuple):
    """How many steps back a graph goes."""

    steps: int
    is_cut: bool  # it goes back further than the steps that are remembered
    nodes_seen: int


class StepMarks:
    """The node numbers at which the last steps ended, which tell the step that made a node."""

    def __init__(self) -> None:
        self._marks = deque([nodes_made()], maxlen=_MOST_STEPS)

    def end_step(self) -> None:
        if (mark := nodes_made()) > self._marks[-1]:
            self._marks.append(mark)

    def reach(self, node: Any) -> Reach:
        newest = node._sequence_nr()
        waiting, seen, steps = [(0, 0, node)], {newest}, {bisect_right(self._marks, newest)}
        idle = 0
        while waiting and idle < _PATIENCE:
            idle += 1
            with suppress(RuntimeError):  # the node of a custom function may be gone
                for parent, _ in heapq.heappop(waiting)[2].next_functions:
                    number = _UNNUMBERED if parent is None else parent._sequence_nr()
                    if number < _UNNUMBERED and number not in seen:
                        seen.add(number)
                        step = bisect_right(self._marks, number)
                        idle = idle if step in steps else 0
                        steps.add(step)
                        heapq.heappush(waiting, (step, len(seen), parent))  # oldest first, then breadth first
        return Reach(len(steps), 0 in steps and len(self._marks) == _MOST_STEPS, len(seen))
