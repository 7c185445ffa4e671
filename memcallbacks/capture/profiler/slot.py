"""Owns the process's one profiler slot, and gives it up whenever the user's own profiler wants it."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
import torch.autograd.profiler as kineto
import torch.autograd.profiler_legacy as legacy

from memcallbacks.capture.patch import intercept
from memcallbacks.capture.profiler import recordings
from memcallbacks.capture.profiler.log_levels import WarningMute
from memcallbacks.capture.profiler.recordings import DetailedRecording, LightRecording, profiler_is_on
from memcallbacks.capture.tensors.scan import instances
from memcallbacks.capture.torch_private import in_backward
from memcallbacks.errors import UsageError
from memcallbacks.events.model import Trace

Recording = LightRecording | DetailedRecording

# Asking first is not enough: a profiler in warm-up cannot be seen, and one that starts inside ours raises.
_THEIR_CALLS = [
    (kineto, "_prepare_profiler", True),
    (kineto, "_enable_profiler", True),
    (kineto, "_disable_profiler", False),
    (legacy, "_enable_profiler_legacy", True),
    (legacy, "_disable_profiler_legacy", False),
]


class ProfilerSlot:
    """Holds at most one open recording. A process has at most one slot installed."""

    installed: ClassVar["ProfilerSlot | None"] = None

    def __init__(self, on_pause: Callable[[], None]) -> None:
        self._on_pause = on_pause
        self._recording: Recording | None = None
        self._may_be_on = False  # from before a recording opens until it has closed: Ctrl-C can come any time
        self._thread = threading.get_ident()
        self._theirs_is_on = _profiler_in_warm_up()
        self._undo = ExitStack()
        for module, name, starts in _THEIR_CALLS:
            self._undo.callback(intercept(module, name, partial(self._give_way, starts)))
        ProfilerSlot.installed = self

    def uninstall(self) -> None:
        try:
            self.close()
        finally:
            self._undo.close()
            if ProfilerSlot.installed is self:
                ProfilerSlot.installed = None

    def is_free(self) -> bool:
        if self._may_be_on or in_backward():
            return False
        if self._theirs_is_on or profiler_is_on():
            self._on_pause()
            return False
        return True

    def open(self, kind: Callable[[], Recording]) -> None:
        """Start a recording. Ask `is_free` first."""
        self._may_be_on, self._thread = True, threading.get_ident()
        self._recording = kind()

    def close(self) -> Recording | None:
        """Close the recording, and return it if it was open all the time since `open`."""
        if not self._may_be_on or threading.get_ident() != self._thread or in_backward():
            return None
        recording, self._recording = self._recording, None
        if recording:
            recording.close()
        else:
            recordings.close_whatever_is_open()
        self._may_be_on = False
        return recording

    def _give_way(self, starts: bool, their_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._theirs_is_on = starts
        if starts and self.close():
            self._on_pause()
        return their_call(*args, **kwargs)


def _profiler_in_warm_up() -> bool:
    return any(
        getattr(profile, "entered", False) and getattr(profile, "kineto_results", None) is None
        for profile in instances(kineto.profile)
    )


def _uninstall() -> None:
    if ProfilerSlot.installed:
        ProfilerSlot.installed.uninstall()


def _before_fork() -> None:
    """Close Kineto, which a child must not do once it has started CUPTI, whose threads the child lacks."""
    slot = ProfilerSlot.installed
    if slot and isinstance(slot._recording, DetailedRecording) and torch.cuda.is_initialized():
        slot.close()


atexit.register(_uninstall)  # a tracer left on at exit crashes the interpreter
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


@contextmanager
def standalone_recording() -> Iterator[Trace]:
    """The profiler's side of `engines.standalone_recording`. A tracker that is running pauses."""
    if slot := ProfilerSlot.installed:
        slot.close()
    if profiler_is_on() or (slot._theirs_is_on if slot else _profiler_in_warm_up()):
        raise UsageError("A torch profiler is running, and only one can. Call this outside its block.")
    trace, mute = Trace(), WarningMute()
    recording = DetailedRecording(shapes=False, stacks=False)
    mute.on()
    try:
        yield trace
    finally:
        mute.off()
        recording.close()
    vars(trace).update(vars(recording.read()))
