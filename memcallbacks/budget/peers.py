"""The other ranks that train the same model."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from memcallbacks.capture import ranks
from memcallbacks.errors import PlanError
from memcallbacks.planning.probe.passes import Skipped

T = TypeVar("T")


class Peers:
    """All ranks, or this process alone. They talk over gloo, for which no GPU has to wait."""

    def __init__(self, *, are_many: bool) -> None:
        self._group: Any = dist.new_group(backend="gloo") if are_many and ranks.count() > 1 else None
        self.rank = ranks.current() if self._group else 0

    def gather(self, value: T) -> list[T]:
        values = [value] * (ranks.count() if self._group else 1)
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return values

    def together(self, work: Callable[[], T]) -> T:
        """Do some work on every rank. If it fails on any, it raises on all, so that none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather((isinstance(error, Skipped), repr(error)))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise (Skipped if failure[0] else PlanError)(f"Planning failed on rank {rank}: {failure[1]}")
        return result

    def close(self) -> None:
        group, self._group = self._group, None
        if group and ranks.is_distributed():
            dist.destroy_process_group(group)
