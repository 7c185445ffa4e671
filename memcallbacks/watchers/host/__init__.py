"""The host's memory: how much is left, and evidence of what makes this process or its loader workers grow."""

from memcallbacks.watchers.host.limits import host_capacity, host_room
from memcallbacks.watchers.host.watcher import HostWatcher

__all__ = ["HostWatcher", "host_capacity", "host_room"]
