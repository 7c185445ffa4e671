"""The note on the host's memory."""

from dataclasses import dataclass
from typing import Literal

from memcallbacks.store.notes.base import Note

Profiler = Literal["torch", "cuda_history"]
ACCOUNTS = 0.5  # the share of a growth that a cause must account for


@dataclass(frozen=True, kw_only=True)
class HostSample(Note):
    """What the process's memory is made of at a step's end; or, with a `worker_pid`, a loader worker's."""

    kind = "host"
    fit: int = 0
    step: int = 0
    capacity_bytes: int | None = None
    rss_bytes: int | None = None
    mapped_bytes: int | None = None  # resident pages of files, which the kernel takes back at need
    data_bytes: int | None = None  # private addresses that are or were writable, resident or not
    code_bytes: int | None = None  # those among them for code that was generated at run time
    malloc_used_bytes: int | None = None
    malloc_free_bytes: int | None = None
    tensor_bytes: int | None = None
    arrow_bytes: int | None = None
    heap_bytes: int | None = None  # Python's, while tracemalloc is on
    tracemalloc_bytes: int | None = None  # its own records
    profiler: Profiler | None = None
    figures: int | None = None
    figure_bytes: int | None = None  # of one

    # The Python objects that best explain the growth since the step `counted_since`.
    counted_since: int | None = None
    was_collected: bool | None = None  # whether the collector has made a full pass since
    object_type: str | None = None
    objects: int | None = None
    object_bytes: int | None = None
    object_holder: str | None = None  # their container, which is "" if it has no name
    object_limit: int | None = None  # its `maxlen`

    worker_pid: int | None = None
    workers: int = 0
    worker_steps: int | None = None  # of their stage, since they were first seen
    worker_allocated_bytes: int | None = None  # with all that it inherited; the lowest of three readings
    worker_shared_bytes: int | None = None  # inherited and not yet copied
    worker_bytes: int | None = None  # private

    @property
    def used_bytes(self) -> int | None:
        """What has been allocated and not freed. Filling a buffer does not change it."""
        if self.data_bytes is None:
            return None
        return self.data_bytes - (self.code_bytes or 0) - (self.malloc_free_bytes or 0)

    def growth(self, name: str, before: "HostSample") -> int:
        """How much a field has risen. Where it is unknown, there is no evidence that it has."""
        now, then = getattr(self, name), getattr(before, name)
        return 0 if now is None or then is None else now - then

    def used_growth(self, before: "HostSample") -> int:
        """The rise in what is allocated, without tensors and tracemalloc's records."""
        others = self.growth("tensor_bytes", before) + self.growth("tracemalloc_bytes", before)
        return self.growth("used_bytes", before) - others
