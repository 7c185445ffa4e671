"""How many steps' autograd graphs a tensor keeps."""

import heapq
from contextlib import suppress
from typing import Any

import torch

MOST_STEPS = 400
_PATIENCE = 48  # nodes in a row that lead to no older step: a running total's last value is only a few away
_UNNUMBERED = 2**63  # the nodes that accumulate gradients


def nodes_made() -> int:
    """Autograd numbers the nodes that a thread makes, and this is the next number."""
    return torch.autograd._get_sequence_nr()


def node_of(tensor: torch.Tensor) -> Any:
    with suppress(RuntimeError):  # a view whose base was changed in place may refuse
        return tensor.grad_fn
    return None


def steps_spanned(node: Any, nodes_per_step: float) -> tuple[int, int]:
    """The steps that a graph reaches back over, up to `MOST_STEPS`; and the nodes that it took to find out."""
    newest = node._sequence_nr()
    waiting, seen, steps = [(0, 0, node)], {newest}, {0}
    idle = 0
    while waiting and idle < _PATIENCE and len(steps) < MOST_STEPS:
        idle += 1
        with suppress(RuntimeError):  # the node of a custom function may be gone
            for parent, _ in heapq.heappop(waiting)[2].next_functions:
                number = _UNNUMBERED if parent is None else parent._sequence_nr()
                if number < _UNNUMBERED and number not in seen:
                    seen.add(number)
                    age = round((newest - number) / nodes_per_step)
                    idle = idle if age in steps else 0
                    steps.add(age)
                    heapq.heappush(waiting, (-age, len(seen), parent))  # the oldest step first, breadth first
    return len(steps), len(seen)
