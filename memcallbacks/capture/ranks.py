"""This process's place among the ranks, found without any collective."""

import uuid
from collections import Counter
from typing import NamedTuple

import torch.distributed as dist

_runs_begun: Counter[str] = Counter()


class Membership(NamedTuple):
    rank: int
    world_size: int
    run_id: str


def join(purpose: str) -> Membership:
    """The ranks' nth runs for one purpose get one id: whichever rank comes first sets it, and nobody waits."""
    proposal = uuid.uuid4().hex
    if not (dist.is_available() and dist.is_initialized()):
        return Membership(0, 1, proposal)
    _runs_begun[purpose] += 1
    key = f"memcallbacks/{purpose}/{_runs_begun[purpose]}"
    agreed = dist.distributed_c10d._get_default_store().compare_set(key, "", proposal)
    return Membership(dist.get_rank(), dist.get_world_size(), agreed.decode())


def current() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
