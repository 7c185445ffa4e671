"""Notes how a fit trains, which decides the changes that are open to it."""

from memcallbacks.watchers.base import Fit, Watcher


class SetupWatcher(Watcher):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
