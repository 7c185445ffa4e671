"""This process's place among the ranks, found without any collective."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from memcallbacks.errors import warn

is_alone = False  # whether this process plays one rank of a job whose others do not exist
_fits_begun: Counter[str] = Counter()


def agreement(purpose: str) -> Callable[[str], str]:
    """A function from this rank's proposal to that of whichever rank came first. Nobody waits.

    The ranks' nth fits for one purpose belong together.
    """
    if not _has_ranks():
        return lambda proposal: proposal
    _fits_begun[purpose] += 1
    return partial(_first_proposal, f"memcallbacks/{purpose}/{_fits_begun[purpose]}")


def _first_proposal(key: str, proposal: str) -> str:
    try:
        # The key in front of the value tells a rank's proposal from whatever else a store may answer.
        answer = dist.distributed_c10d._get_default_store().compare_set(key, "", key + proposal).decode()
        if not answer.startswith(key):
            raise ValueError(f"it answered {answer[:40]!r}")
    except Exception as error:  # a store may be any class of the user's
        warn(f"the process group's store does not work ({error!r}), so each rank stores a run of its own.")
        return proposal
    return answer.removeprefix(key)


def current() -> int:
    return dist.get_rank() if _has_ranks() else 0


def count() -> int:
    return dist.get_world_size() if _has_ranks() else 1


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _has_ranks() -> bool:
    """Whether there is a real process group. The other ranks of torch's `fake` one do not exist."""
    return is_distributed() and not is_alone and "fake" not in dist.get_backend()
