"""What the sampler needs of an engine: our own recorder, or torch's profiler."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from mmap import mmap
from typing import NamedTuple, Protocol

import torch

from memcallbacks.capture.readings import Sample
from memcallbacks.capture.tensors.models import Named, TrackedModels
from memcallbacks.capture.tensors.scan import scan
from memcallbacks.errors import WarnOnce
from memcallbacks.events.model import Trace

CPU = ("cpu", "allocated")
DEVICES = ["cpu", *(f"cuda:{index}" for index in range(128))]  # as the recorder numbers them


class TooManyEvents(Exception):
    """A recording is past its engine's limit."""


class Slack(bytes):
    """By how much a step's blocks were larger than their rounded requests, packed as in `recorder.h`."""

    def on(self, device: str) -> dict[int, int]:
        """By the moment of each event that has any. That of a free is negative."""
        return {moment: size for at, moment, size in struct.iter_unpack("IIq", self) if DEVICES[at] == device}


class Recording(Protocol):
    """The events of a step that has just ended. They last until the next one begins, unless they are kept."""

    is_whole: bool

    def signature(self, devices: Sequence[str]) -> Hashable | None:
        """What two steps share if they did the same on these devices. None if the engine cannot tell."""

    def slack(self) -> Slack:
        """What may differ between two steps with one signature."""

    def keep(self) -> None: ...

    def read(self) -> Trace:
        """The events, with the CPU's start level if it has one. Gradients may be unresolved."""


class TraceGuard:
    """Guards work on a trace. If that fails, the step loses its trace, and nothing else is lost."""

    def __init__(self, warn_once: WarnOnce) -> None:
        self.has_given_up = False  # on steps so large that each try would take gigabytes
        self._warn_once = warn_once

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except TooManyEvents as error:
            self.has_given_up = True
            self._warn_once("events", f"{error} Later steps get counters only.")
        except Exception as error:
            self._warn_once("trace", f"a step's trace could not be made ({error!r}). Tracking goes on.")


class Setting(NamedTuple):
    """What an engine works with in one fit. `open_page` maps the file that is to name the last op."""

    tracked: TrackedModels
    wants_ops: bool
    guard: TraceGuard
    warn_once: WarnOnce
    open_page: Callable[[], mmap | None]


class Engine:
    """Follows the allocators between samples. This base follows nothing, and leaves only the counters.

    At each end of a step or an epoch the sampler calls `stop`, perhaps `begin_step`, and then `resume`.
    """

    counts_cuda = False  # whether its samples have the peaks of CUDA's devices, over all threads
    met_loaded_script = False

    def __init__(self) -> None:
        self._marks = 0

    def _older_tensors(self, tracked: TrackedModels) -> Iterator[torch.Tensor]:
        """What the CPU's level starts from."""
        tensors, self.met_loaded_script = scan()
        return chain(tensors, (named.tensor for named in tracked.named_tensors()))

    def mark(self) -> None:
        """Note a moment, for which `stop` is to give a sample too."""
        self._marks += 1

    def stop(self, *, discard: bool) -> tuple[list[Sample], Recording | None]:
        """A sample for each mark and one for now; and the open step's events, unless they are unwanted."""
        marks, self._marks = self._marks, 0
        return [{} for _ in range(marks + 1)], None

    def begin_step(
        self, kind: Hashable, tensors: list[Named], *, planned: bool, watches_cpu: bool
    ) -> tuple[bool, Sample]:
        """Count these tensors. Returns whether the step is recorded, and the CPU's reading as it begins.

        A `planned` step is sure to be traced. Steps of two kinds never repeat each other.
        """
        return False, {}

    def resume(self, *, watches_cpu: bool) -> Sample:
        """Go on. Returns the CPU's level, if the engine has had to count it afresh."""
        return {}

    def review_models(self) -> None:
        """The models, or their modules, may be others by now."""

    def close(self) -> None:
        pass
