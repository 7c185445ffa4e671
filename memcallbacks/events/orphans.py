"""Completes orphans: the accelerator's events that happened outside every op and Python call.

Torch tells only their time, thread and size. The allocator's history gives their addresses, where it is on.
"""

from bisect import bisect_right
from collections import defaultdict
from math import inf
from operator import attrgetter

from memcallbacks.events.model import NO_ADDRESS, Allocation, Levels, Trace


def count_levels(trace: Trace) -> None:
    """Give each orphan the levels that follow from the event before it."""
    if NO_ADDRESS not in map(attrgetter("address"), trace.allocations):
        return
    levels = dict(trace.start)
    trace.allocations.sort(key=attrgetter("time"))
    for index, event in enumerate(trace.allocations):
        before = levels.get(event.device, Levels())
        if event.address == NO_ADDRESS and before.allocated is not None:
            reserved = before.reserved if event.size < 0 else None  # an allocation may take a new segment
            event = event._replace(levels=Levels(before.allocated + event.size, None, reserved))
            trace.allocations[index] = event
        levels[event.device] = event.levels


def infer_addresses(trace: Trace) -> None:
    """Pair the orphans that still lack an address with blocks of their size, so that sizes add up.

    Of two such blocks it may pick the wrong one. An orphan with no partner gets a negative address.
    """
    for device in {event.device for event in trace.allocations if event.address == NO_ADDRESS}:
        events = sorted((e for e in trace.allocations if e.device == device), key=attrgetter("time"))
        seen_at: dict[int, list[int]] = defaultdict(list)
        for time, address in sorted((t.time, t.address) for t in trace.tensors if t.device == device):
            seen_at[address].append(time)
        _pair(events, seen_at)
        trace.allocations = [event for event in trace.allocations if event.device != device] + events


def _pair(events: list[Allocation], seen_at: dict[int, list[int]]) -> None:
    following: dict[int, Allocation] = {}  # by an event's index, the next one at its address
    last: dict[int, int] = {}
    for index, event in enumerate(events):
        if event.address != NO_ADDRESS:
            if event.address in last:
                following[last[event.address]] = event
            last[event.address] = index

    def reused_at(born: int) -> float:
        return following[born].time if born in following else inf

    def may_end(born: int, time: int) -> bool:
        """Whether a block can go at that time: no tensor is seen in it afterwards."""
        times = seen_at[events[born].address]
        return time <= reused_at(born) and bisect_right(times, time) == bisect_right(times, reused_at(born))

    unfreed: dict[int, list[int]] = defaultdict(list)  # by size, the births whose free was not seen
    freed_later: set[int] = set()
    for index, event in enumerate(events):
        births = unfreed[abs(event.size)]
        if event.address == NO_ADDRESS:
            events[index] = event._replace(address=NO_ADDRESS - 1 - index)
        if event.size > 0 and index in following and following[index].size < 0:
            freed_later.add(event.address)
        elif event.size > 0:
            births.append(index)
        elif event.address == NO_ADDRESS:
            # The block whose address is needed soonest, or else the youngest.
            choices = (born for born in reversed(births) if may_end(born, event.time))
            if (born := min(choices, key=reused_at, default=None)) is not None:
                births.remove(born)
                events[index] = event._replace(address=events[born].address)
        elif event.address in freed_later:
            freed_later.remove(event.address)
        elif (
            born := next((each for each in reversed(births) if events[each].address < 0), None)
        ) is not None:
            births.remove(born)
            events[born] = events[born]._replace(address=event.address)
