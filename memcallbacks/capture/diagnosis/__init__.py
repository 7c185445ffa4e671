"""The watchers that gather, while the process lives, what `findings()` and `oom` need."""

from memcallbacks.capture.diagnosis.host import HostWatcher
from memcallbacks.capture.diagnosis.leaks import LeakWatcher
from memcallbacks.capture.diagnosis.oom import OutOfMemoryWatcher
from memcallbacks.capture.diagnosis.peaks import PeakWatcher
from memcallbacks.capture.watchers import Fit, Watcher


def diagnosis_watchers(fit: Fit) -> list[Watcher]:
    return [LeakWatcher(fit), HostWatcher(fit), PeakWatcher(fit), OutOfMemoryWatcher(fit)]
