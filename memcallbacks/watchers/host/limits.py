"""How much memory the host has, and how much of it is left."""

from contextlib import suppress

import psutil

from memcallbacks.capture.counters.cgroups import memory_limits


def host_capacity() -> int:
    """The machine's memory, or the limit of the container or the job if that is lower."""
    return min([psutil.virtual_memory().total, *(each.limit_bytes for each in memory_limits())])


def host_room() -> int:
    """How much more this process can take before it meets the nearest limit."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = [psutil.virtual_memory().available]
    rooms += [limit - (used.rss if taken is None else taken) for limit, taken in memory_limits()]
    with suppress(AttributeError):  # only Linux and FreeBSD have `ulimit -v` here
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
            rooms.append(limit - used.vms)
    return max(min(rooms), 1)
