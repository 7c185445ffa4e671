"""The note on the host's memory."""

from dataclasses import dataclass

from memcallbacks.store.notes.base import Note


@dataclass(frozen=True, kw_only=True)
class HostSample(Note):
    """The pages of files that the process maps, and the private memory of one of its loader workers."""

    kind = "host"
    fit: int = 0
    step: int = 0
    mapped_bytes: int | None = None
    worker_bytes: int | None = None
    worker_pid: int | None = None
    workers: int = 0
