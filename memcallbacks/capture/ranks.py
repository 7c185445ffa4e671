"""This process's place among the ranks, found without any collective."""

from collections import Counter
from collections.abc import Callable

import torch.distributed as dist

_fits_begun: Counter[str] = Counter()


def agreement(purpose: str) -> Callable[[str], str]:
    """A function from this rank's proposal to that of whichever rank came first. Nobody waits.

    The ranks' nth fits for one purpose belong together.
    """
    if not is_distributed():
        return lambda proposal: proposal
    _fits_begun[purpose] += 1
    key = f"memcallbacks/{purpose}/{_fits_begun[purpose]}"
    return lambda proposal: dist.distributed_c10d._get_default_store().compare_set(key, "", proposal).decode()


def current() -> int:
    return dist.get_rank() if is_distributed() else 0


def count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
