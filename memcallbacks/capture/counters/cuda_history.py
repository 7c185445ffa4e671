"""The CUDA allocator's own history over a traced step, which tells what the profiler's events lack."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memcallbacks.capture.patch import intercept
from memcallbacks.errors import WarnOnce
from memcallbacks.events.history import Entry, HeldBlock, waiting_bytes
from memcallbacks.events.model import NO_ADDRESS, Allocation, TensorInfo, Trace

_C: Any = torch._C
_MAX_ENTRIES = 1_000_000
_THEIR_CALLS = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy", "_cuda_isHistoryEnabled")
_SLOW_READ_S = 1.0  # the user's history may be of any length, with stacks whose symbols have to be looked up


class AllocatorHistory:
    """The process's one history. We only read it if the user has it on, and let go if they ask for it."""

    def __init__(self, warn_once: WarnOnce) -> None:
        self._warn_once = warn_once
        self._undo: list[Callable[[], None]] = []  # not empty while the history is ours
        self._reads_theirs = True

    def begin(self) -> None:
        """Turn the history on, unless it is. CUDA must be initialised, with the native allocator."""
        if not _C._cuda_isHistoryEnabled():
            torch.cuda.memory._record_memory_history("all", None, "python", _MAX_ENTRIES)
            self._undo.append(lambda: torch.cuda.memory._record_memory_history(None, None, "python"))
            self._undo.extend(intercept(_C, name, self._hand_over) for name in _THEIR_CALLS)

    def _hand_over(self, their_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.end()
        return their_call(*args, **kwargs)

    def snapshot(self) -> dict[str, Any] | None:
        if self._undo:
            return torch.cuda.memory._snapshot()
        if not self._reads_theirs:
            return None
        began = time.monotonic()
        snapshot = torch.cuda.memory._snapshot()
        if time.monotonic() - began > _SLOW_READ_S:
            self._reads_theirs = False
            self._warn_once(
                "history",
                "the allocator history that you record is slow to read, so later traces have no active bytes "
                "per op and no streams.",
            )
        return snapshot

    def end(self) -> None:
        while self._undo:
            self._undo.pop()()


def add_history(trace: Trace, device: str, entries: Sequence[Entry], blocks: list[HeldBlock]) -> None:
    """Give a device's events their addresses, streams, requested sizes and active levels.

    `blocks` are those held at the end, and join the trace's tensors.
    """
    events = sorted((event for event in trace.allocations if event.device == device), key=lambda e: e.time)
    end = max((event.time for event in events), default=0) + 1
    trace.tensors += [
        TensorInfo(end, device, block.address, block.size, stream=block.stream, requested=block.requested)
        for block in blocks
        if not block.waiting
    ]
    positions = _positions(events, entries)
    if not positions:
        return
    # The history has requested bytes, so a block's size is known only if the profiler saw it go.
    sizes = {position: abs(event.size) for position, event in zip(positions, events, strict=True)}
    waiting = waiting_bytes(entries, {b.address: b.size for b in blocks if b.waiting}, sizes.get)
    trace.allocations = [event for event in trace.allocations if event.device != device]
    for position, event in zip(positions, events, strict=True):
        allocated, waits = event.levels.allocated, waiting[position + 1]
        levels = event.levels._replace(
            active=None if waits is None or allocated is None else allocated + waits
        )
        entry = entries[position]
        trace.allocations.append(
            event._replace(
                address=entry["addr"], levels=levels, stream=entry["stream"], requested=entry["size"]
            )
        )


def _positions(events: list[Allocation], entries: Sequence[Entry]) -> list[int]:
    """Each event's entry in the history, or nothing if one lacks it. The clocks differ, so order has to tell.

    The history may begin long before the step and has every thread, so the search runs backwards and skips.
    """
    positions = []
    position = len(entries)
    for event in reversed(events):
        position -= 1
        while position >= 0 and not _is_entry_of(event, entries[position]):
            position -= 1
        if position < 0:
            return []
        positions.append(position)
    return positions[::-1]


def _is_entry_of(event: Allocation, entry: Entry) -> bool:
    if entry["action"] != ("alloc" if event.size > 0 else "free_requested"):
        return False
    if event.address == NO_ADDRESS:  # under any of the allocator's settings, rounding at most doubles a size
        return bool(entry["size"] <= abs(event.size) <= 2 * entry["size"] + 512)
    return bool(entry["addr"] == event.address)
