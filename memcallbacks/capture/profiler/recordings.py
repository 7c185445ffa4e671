"""The two kinds of recording, each opened and closed through torch's private profiler calls.

Close a recording on the thread that opened it, and never during backward: either can crash the process.
"""

import cProfile
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import torch

from memcallbacks.capture.profiler.event_tree import read_cpu_allocations, read_tree, with_orphans
from memcallbacks.capture.profiler.log_levels import WarningMute, quiet_profiler
from memcallbacks.capture.tensors.models import Names
from memcallbacks.capture.torch_private import around_compiling
from memcallbacks.events.model import Allocation, Trace

_profiler: Any = torch._C._profiler
_autograd: Any = torch._C._autograd
_NEEDED = (
    *("_prepare_profiler", "_enable_profiler", "_disable_profiler", "_profiler_enabled", "_profiler_type"),
    *("_enable_profiler_legacy", "_disable_profiler_legacy", "_enable_record_function"),
)
# The Python tracer reads `.grad` of each module's parameters, and FSDP's are no leaves.
_NOISE = re.compile("The .grad attribute of a Tensor")
_NOISY_MODULE = re.compile(r"torch\.nn\.modules\.module")
_TRACER_NOISE: Any = ("ignore", _NOISE, UserWarning, _NOISY_MODULE, 0)
# It takes the new `f_locals` for a dict: https://github.com/pytorch/pytorch/issues/148273
TRACER_CRASHES = sys.version_info >= (3, 13) and torch.__version__ < "2.8"


def profiler_is_on() -> bool:
    return bool(_autograd._profiler_enabled())


def close_whatever_is_open() -> None:
    """Close a recording of ours that Ctrl-C caught half opened or half closed."""
    _autograd._enable_record_function(True)
    kind = _autograd._profiler_type().name
    if kind == "LEGACY":
        _autograd._disable_profiler_legacy()
    elif kind == "KINETO":
        with quiet_profiler():
            _autograd._disable_profiler()


def check_private_calls() -> str | None:
    """What this torch lacks of the private calls that recordings need, if anything."""
    missing = [name for name in _NEEDED if not hasattr(_autograd, name) and not hasattr(_profiler, name)]
    try:
        _config("CPU")
    except (AttributeError, TypeError):
        missing.append("the expected ProfilerConfig")
    return ", ".join(missing) or None


def absorb_first_complaint() -> None:
    """Provoke in silence the allocator's complaint of the first free that it cannot match."""
    mute, older = WarningMute(), torch.UntypedStorage(1, device="cpu")
    with _brief_recording():
        mute.on()
        del older
        mute.off()


@contextmanager
def _brief_recording() -> Iterator["LightRecording"]:
    try:
        yield (recording := LightRecording())
        recording.close()
    except BaseException:  # Ctrl-C can come at any time
        close_whatever_is_open()
        raise


@cache
def _config(state: str, *, shapes: bool = False, stacks: bool = False) -> Any:
    memory, flops, modules = True, False, False
    kind, extras = getattr(_profiler.ProfilerState, state), _profiler._ExperimentalConfig()
    return _profiler.ProfilerConfig(kind, shapes, memory, stacks, flops, modules, extras)


class LightRecording:
    """The sizes of CPU allocations and nothing else: the legacy profiler with record functions off."""

    def __init__(self) -> None:
        _autograd._enable_profiler_legacy(_config("CPU"))
        _autograd._enable_record_function(False)
        self._events: list[Any] = []

    def close(self) -> None:
        _autograd._enable_record_function(True)
        threads = _autograd._disable_profiler_legacy()
        self._events = [event for thread in threads for event in thread]
        if len(threads) > 1:
            self._events.sort(key=lambda event: event.start_us())

    def sizes(self) -> list[int]:
        """Signed sizes in order, with a 0 for each event that is no CPU allocation."""
        return [event.cpu_memory_usage() for event in self._events]

    def has_events(self) -> bool:
        return any(event.cpu_memory_usage() or event.cuda_memory_usage() for event in self._events)

    def times(self, opened_at: int) -> list[int]:
        """Unix nanoseconds of the same events. Reading them doubles the cost, so ask only when needed."""
        times = [int(event.start_us() * 1000) for event in self._events]
        # Outside Linux the legacy profiler's clock has an origin of its own.
        offset = opened_at - times[0] if abs(opened_at - times[0]) > 60 * 10**9 else 0
        return [time + offset for time in times]


class DetailedRecording:
    """Allocations with addresses, operators with their inputs, and Python calls: Kineto."""

    def __init__(self, *, shapes: bool = True, stacks: bool = True) -> None:
        # The Python tracer would evict a profile function that is already there, such as cProfile.
        self.has_stacks = stacks and not TRACER_CRASHES and sys.getprofile() is None
        self._result: Any = None
        self.fault: str | None = None
        self._tracer_evicted = False
        config = _config("KINETO", shapes=shapes, stacks=self.has_stacks)
        activities = {_profiler.ProfilerActivity.CPU}
        # Without user scopes, no `record_function` range can outlive the recording and crash a later one.
        scopes = {_profiler.RecordScope.FUNCTION, _profiler.RecordScope.BACKWARD_FUNCTION}
        with quiet_profiler():
            _prepare(config, activities)
        with quiet_profiler():  # the first prepare sets the log level anew
            _autograd._enable_profiler(config, activities, scopes)
        self._tracer = sys.getprofile()
        # `filterwarnings` would make the user's once-only warnings show again.
        self._filters = cast(list[Any], warnings.filters)
        self._filters.insert(0, _TRACER_NOISE)
        self._leave_compiler = around_compiling(self._compile_began, self._compile_ended)

    def _compile_began(self, *_: object) -> None:
        """Pause while the compiler works, which would cost ten times the time and hundreds of megabytes."""
        if self.has_stacks and type(sys.getprofile()) is type(self._tracer):  # each thread may have its own
            sys.setprofile(None)
        _autograd._enable_record_function(False)

    def _compile_ended(self, *_: object) -> None:
        _autograd._enable_record_function(True)

    def close(self) -> None:
        if self._leave_compiler:
            self._leave_compiler()
        with suppress(ValueError):
            self._filters.remove(_TRACER_NOISE)
        successor = sys.getprofile()
        self._tracer_evicted = self.has_stacks and successor is not self._tracer
        self._tracer = None
        try:
            with quiet_profiler():
                self._result = _autograd._disable_profiler()
        except Exception as error:  # it is closed all the same, and the caller may be the user's code
            self.fault = repr(error)
        # Closing also removes a profile function that was installed after ours.
        if self._tracer_evicted and isinstance(successor, cProfile.Profile):
            successor.enable()
        elif self._tracer_evicted and callable(successor):
            sys.setprofile(successor)

    def read(self, names: Names | None = None) -> Trace:
        """The recorded events. It is for the caller to fill in the start levels, and to complete orphans."""
        trace = read_tree(self._roots(), names or Names(), tracer_evicted=self._tracer_evicted)
        if torch.cuda.is_initialized() or torch.xpu.is_initialized():
            trace.allocations = with_orphans(trace.allocations, self._result.events())
        return trace

    def cpu_allocations(self) -> list[Allocation]:
        return read_cpu_allocations(self._roots())

    def release(self) -> bool:
        """Let go of the events. Returns whether they kept memory alive.

        Shapes come with a weak reference to each input, which keeps the tensors inside a wrapper, a sparse
        CSR tensor's among them.
        """
        with _brief_recording() as frees:
            self._result = None
        return frees.has_events()

    def _roots(self) -> list[Any]:
        if self._result is None:
            raise RuntimeError(self.fault)
        return self._result.experimental_event_tree()


def _prepare(config: Any, activities: set[Any]) -> None:
    try:
        # Naming the activities leaves out the tracing of CUDA runtime calls, which the CPU set includes.
        wanted = {activity: {"CPU_OP", "CPU_INSTANT_EVENT", "PYTHON_FUNCTION"} for activity in activities}
        _autograd._prepare_profiler(config, activities, wanted)
    except TypeError:
        # Before torch 2.12 there is no filter, and the CPU set would attach CUPTI for good.
        # MTIA's has no kind of CUDA's, while an empty set may stand for all. Ops are recorded in any case.
        _autograd._prepare_profiler(config, {_profiler.ProfilerActivity.MTIA})
