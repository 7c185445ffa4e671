"""Reads a caching allocator's history, the one source that tells when a freed block stops being active."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

Entry = Mapping[str, Any]

# Entries that one allocator call makes lie closer than this. In a real history of 7,370 frees, 7,365 did.
_SAME_CALL_US = 10


class HeldBlock(NamedTuple):
    """A snapshot's block that is not free. One that is `waiting` was freed, and waits for another stream."""

    device: int
    address: int
    size: int
    requested: int
    stream: int | None
    waiting: bool
    frames: Sequence[Entry]


def held_blocks(segments: Sequence[Entry]) -> Iterator[HeldBlock]:
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            size, state = block["size"], block["state"]
            if state != "inactive":
                requested, is_waiting = block.get("requested_size", size), state != "active_allocated"
                stream, frames = segment.get("stream"), block.get("frames", ())
                yield HeldBlock(segment["device"], address, size, requested, stream, is_waiting, frames)
            address += size


def waiting_bytes(
    entries: Sequence[Entry], waiting_at_end: Mapping[int, int], size_at: Callable[[int], int | None]
) -> list[int | None]:
    """The bytes that are freed but still active: before the first entry, and after each one.

    `waiting_at_end` has the sizes of such blocks by address, when the history ends. `size_at(index)` is the
    size of an entry's block. While a block of unknown size waits, the sum is None.
    """
    end = len(entries)
    waits: list[tuple[int, int, int | None]] = []
    requested: dict[int, int] = {}
    for index, entry in enumerate(entries):
        if entry["action"] == "free_requested":
            requested[entry["addr"]] = index
        elif entry["action"] == "free_completed":
            since = requested.pop(entry["addr"], -1)
            if since < 0:
                waits.append((since, index, size_at(index)))
            elif since < index - 1 or _is_in_later_call(entries, index):
                waits.append((since, index, size_at(since)))
    waits += [(requested.get(address, -1), end, size) for address, size in waiting_at_end.items()]

    sizes, unknowns = [0] * (end + 2), [0] * (end + 2)
    for since, until, size in waits:
        changes, amount = (unknowns, 1) if size is None else (sizes, size)
        changes[since + 1] += amount
        changes[until + 1] -= amount
    sums = zip(accumulate(sizes[:-1]), accumulate(unknowns), strict=False)
    return [None if unknown else size for size, unknown in sums]


def _is_in_later_call(entries: Sequence[Entry], index: int) -> bool:
    """Whether a completion right after its request is in truth the start of the next allocation."""
    if index + 1 == len(entries) or (following := entries[index + 1]["action"]) == "free_requested":
        return False
    before, now, after = (entry.get("time_us", 0) for entry in entries[index - 1 : index + 2])
    waited, rest = now - before, after - now if following == "alloc" else 0  # the driver's calls are slow
    return bool(rest <= _SAME_CALL_US < waited and waited > 2 * rest)
