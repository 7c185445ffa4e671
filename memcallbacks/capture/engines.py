"""Chooses an engine, and lets the trackers and the planner of one process share what there is."""

import os
import threading
from contextlib import AbstractContextManager, ExitStack

from memcallbacks.capture.engine import Engine, Setting
from memcallbacks.capture.native import loading
from memcallbacks.capture.profiler import slot
from memcallbacks.capture.profiler.engine import ProfilerEngine
from memcallbacks.capture.profiler.recordings import check_private_calls
from memcallbacks.errors import UsageError
from memcallbacks.events.model import Trace
from memcallbacks.options import ENGINE_VARIABLE, EngineName, checked_engine

_COUNTERS_ONLY = "so this run has only counters: no traces or CPU levels"

_running: list[Engine] = []
_lock = threading.RLock()  # fits may begin on several threads at once


def _wanted(option: str) -> str:
    default = os.environ.get(ENGINE_VARIABLE) or "auto"
    return checked_engine(default, ENGINE_VARIABLE) if option == "auto" else option


def require(option: str) -> None:
    """Raise if the option, or the environment, insists on an engine that cannot run."""
    wanted = _wanted(option)
    if wanted != "profiler":
        loading.memory_limit()
    if wanted == "native" and (problem := loading.problem()):
        raise UsageError(f"The engine 'native' cannot run here. {problem} Or choose the engine 'auto'.")


def choose(option: str) -> tuple[EngineName, str | None]:
    """The engine to use, and what to tell the user if that is the second choice."""
    if _wanted(option) == "profiler":
        return "profiler", None
    if problem := loading.problem():
        return "profiler", f"torch's profiler stands in for our recorder, so few steps are traced. {problem}"
    return "native", None


def start(name: EngineName, setting: Setting | None, cleanup: ExitStack) -> tuple[Engine, bool]:
    """An engine that lasts until `cleanup` closes, and whether it is the process's first.

    With no setting, it follows nothing.
    """
    with _lock:
        engine, is_first = _make(name, setting) if setting else Engine(), not _running
        _running.append(engine)
        cleanup.callback(_close, engine)
        return engine, is_first


def _make(name: EngineName, setting: Setting) -> Engine:
    # The profiler has one slot, and blinds the recorder while it counts a step's allocations.
    if slot.ProfilerSlot.installed or (_running and name == "profiler"):
        setting.warn_once("second", f"another tracker is running, {_COUNTERS_ONLY}, and no exact peaks.")
        return Engine()
    if name == "native":
        from memcallbacks.capture.native.engine import NativeEngine

        return NativeEngine(setting)
    if missing := check_private_calls():
        setting.warn_once("private", f"this torch lacks {missing}, {_COUNTERS_ONLY}.")
        return Engine()
    return ProfilerEngine(setting)


def _close(engine: Engine) -> None:
    with _lock:
        if engine in _running:
            _running.remove(engine)
            engine.close()


def standalone_recording() -> AbstractContextManager[Trace]:
    """Record a block apart from any tracker. The trace is filled in when the block ends.

    It has allocations and ops. On the CPU, its levels lack older blocks: sum the sizes instead.
    """
    require("auto")
    if slot.ProfilerSlot.installed or choose("auto")[0] == "profiler":
        return slot.standalone_recording()
    from memcallbacks.capture.native import standalone

    return standalone.standalone_recording()


def _after_fork() -> None:
    """A loader's worker would record for nobody, and a tracker in the child is the first of its process."""
    global _lock
    _lock = threading.RLock()
    for engine in list(_running):
        _close(engine)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
