"""This process's place among the ranks, found without any collective."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

_fits_begun: Counter[str] = Counter()


class Membership(NamedTuple):
    """`agree` takes this rank's proposal, and returns that of whichever rank came first. Nobody waits."""

    rank: int
    world_size: int
    agree: Callable[[str], str]


def join(purpose: str) -> Membership:
    """The ranks' nth fits for one purpose belong together."""
    if not is_distributed():
        return Membership(0, 1, lambda proposal: proposal)
    _fits_begun[purpose] += 1
    key = f"memcallbacks/{purpose}/{_fits_begun[purpose]}"
    store = dist.distributed_c10d._get_default_store()
    return Membership(
        dist.get_rank(), dist.get_world_size(), lambda proposal: store.compare_set(key, "", proposal).decode()
    )


def current() -> int:
    return dist.get_rank() if is_distributed() else 0


def count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
