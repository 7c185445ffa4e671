"""Ties what the probe sees in Python to the allocator's events.

A mark is itself an allocation, so it falls into order among the others without comparing two clocks.
"""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from memcallbacks.capture.torch_private import device_name
from memcallbacks.errors import PlanError
from memcallbacks.events.model import Allocation
from memcallbacks.planning.recompute.tensors import is_plain, unobserved
from memcallbacks.planning.search.step import NO_BLOCK

_MARK_BYTES = 1009


@dataclass(eq=False)
class Mark:
    """A moment and some tensors that were alive at it. `Marker.place` finds their tick and blocks."""

    index: int
    seconds: float  # since the mark before, without the probe's own work
    flops: int  # that were counted so far
    address: int
    tensor_addresses: list[int | None]
    is_followed_by_ours: bool = False  # whether the allocations until the next mark are the probe's own
    time: int = 0
    tick: int = 0
    blocks: list[int] = field(default_factory=list)


class Ticks(NamedTuple):
    """For each tick: its time, its block's size and requested size, and the tick at which that was freed."""

    times: np.ndarray
    size: np.ndarray
    requested: np.ndarray
    freed: np.ndarray


def pace() -> float:
    """The seconds that a fixed piece of Python takes now. A busy sibling thread can nearly double them."""
    readings = []
    for _ in range(3):
        began = time.perf_counter()
        sorted({number: str(number) for number in range(1000)}.values())
        readings.append(time.perf_counter() - began)
    return min(readings)


class Stopwatch:
    """Times the work on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cpu = device, device.type == "cpu"
        # A thread's own time leaves out what other programs take, but Windows counts it too coarsely.
        self.clock = time.thread_time if self._is_cpu and sys.platform != "win32" else time.perf_counter
        self._started = self.clock()

    def lap(self) -> float:
        """The seconds since the last lap, once the device has done its work."""
        if not self._is_cpu:
            torch.get_device_module(self._device).synchronize(self._device)
        started, self._started = self._started, self.clock()
        return self._started - started

    def leave_out(self, since: float) -> None:
        """Do not count the time since that reading of `clock`, unless a device worked on meanwhile."""
        if self._is_cpu:
            self._started += self.clock() - since


class Marker:
    """Makes the marks of one profile, and times the work between them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.marks: list[Mark] = []
        self.stopwatch = Stopwatch(device)
        self.flops = 0

    @contextmanager
    def pause(self, tensors: Iterable[torch.Tensor] = ()) -> Iterator[Mark]:
        """Make a mark. The time spent in the block is the probe's, and is not counted."""
        seconds = self.stopwatch.lap()
        with unobserved():
            address = torch.empty(_MARK_BYTES, dtype=torch.uint8, device="cpu").data_ptr()
        mark = Mark(len(self.marks), seconds, self.flops, address, [*map(self._address, tensors)])
        self.marks.append(mark)
        yield mark
        self.stopwatch.lap()

    def mark(self) -> Mark:
        with self.pause() as mark:
            return mark

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Within a pause: what the block allocates is the probe's own, and is left out of the step."""
        self.marks[-1].is_followed_by_ours = True
        yield
        self.mark().seconds = 0

    def _address(self, tensor: torch.Tensor) -> int | None:
        with torch._C.DisableTorchFunction():
            is_ours = is_plain(tensor) and tensor.device == self.device
            return tensor.untyped_storage().data_ptr() if is_ours else None

    def place(self, allocations: list[Allocation]) -> Ticks:
        """Number the ticks, and give each mark its own."""
        device, waiting = device_name(self.device), self.marks[::-1]
        ticks: list[tuple[int, int, int]] = []
        freed: list[int] = []
        alive: dict[int | None, int] = {}
        is_ours = False
        for event in sorted(allocations, key=lambda event: event.time):
            is_mark = event.device == "cpu" and event.size == _MARK_BYTES
            if is_mark and waiting and event.address == waiting[-1].address:
                mark = waiting.pop()
                mark.time, mark.tick, is_ours = event.time, len(ticks), mark.is_followed_by_ours
                mark.blocks = [alive.get(address, NO_BLOCK) for address in mark.tensor_addresses]
                ticks.append((event.time, 0, 0))
                freed.append(len(ticks))
            elif event.device == device:
                # An address that is handed out again was freed, if only on a thread that is not recorded.
                if (block := alive.pop(event.address, None)) is not None:
                    freed[block] = len(ticks)
                if event.size > 0 and not is_ours:
                    alive[event.address] = len(ticks)
                    ticks.append((event.time, event.size, event.requested or event.size))
                    freed.append(sys.maxsize)
        if waiting or len(ticks) == len(self.marks):
            raise PlanError(f"No allocations were reported on {device}, so there is nothing to plan by.")
        times, size, requested = np.array(ticks, dtype=np.int64).T
        return Ticks(times, size, requested, np.array(freed, dtype=np.int64))
