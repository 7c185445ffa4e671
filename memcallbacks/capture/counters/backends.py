"""What each kind of accelerator can tell, and how to ask without making a context or waiting for a kernel."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

_C: Any = torch._C
_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_NO_TRACES = "Steps have levels and peaks, but no operator trace and no active bytes."

# Every public way to reset a device's peaks ends in one of these functions of `torch._C`.
RESET_CALLS = ("_cuda_resetPeakMemoryStats", "_xpu_resetPeakMemoryStats", "_accelerator_resetPeakStats")

EXPANDABLE = (
    "expandable segments are on, so reserved counts mapped pages, and `inactive_split_bytes` is null. "
    "All else is measured as usual."
)


class Counters(NamedTuple):
    """A device's levels, each with its high-water mark or None. What is unknown is left out."""

    levels: dict[str, tuple[int, int | None]]
    extras: dict[str, int]

    @property
    def show_use(self) -> bool:
        return bool(self.levels["allocated"][0] or self.levels["reserved"][1])


class Backend(ABC):
    """One kind of accelerator."""

    kind: str
    reports_events = True  # to the profiler
    shortfall: str | None = None  # what the user should be told is missing, once it is in use

    @abstractmethod
    def indices(self) -> Iterable[int]:
        """The devices that may be in use. None are before torch has set the back end up."""

    @abstractmethod
    def counters(self, index: int) -> Counters: ...

    def reset_peaks(self, index: int) -> None:
        getattr(torch, self.kind).reset_peak_memory_stats(index)

    def total_bytes(self, index: int) -> int:
        return int(getattr(torch, self.kind).get_device_properties(index).total_memory)


def _counters(stats: dict[str, Any], levels: Iterable[str]) -> Counters:
    sums = {name: stats[f"{name}_bytes"]["all"] for name in levels}
    counters = Counters({name: (each["current"], each["peak"]) for name, each in sums.items()}, {})
    if "active" in sums:  # requested bytes are those of active blocks
        counters.extras["rounding"] = sums["active"]["current"] - stats["requested_bytes"]["all"]["current"]
    return counters


class Cuda(Backend):
    """NVIDIA's GPUs, and AMD's, which torch presents as CUDA too."""

    kind = "cuda"

    def __init__(self) -> None:
        self.is_expandable = False
        self._count: int | None = None

    def indices(self) -> Iterable[int]:
        if not torch.cuda.is_initialized():
            return ()
        if self._count is None:
            self._count = torch.cuda.device_count()
            self._learn_mode()
        if torch.version.hip:
            return range(self._count)
        # A rank sees all the GPUs of its machine, and this is far cheaper than reading their counters.
        return filter(_C._cuda_hasPrimaryContext, range(self._count))

    def _learn_mode(self) -> None:
        allocator = torch.cuda.get_allocator_backend()
        if allocator != "native":
            self.reports_events = False
            self.shortfall = f"the {allocator} allocator reports no single allocations. {_NO_TRACES}"
        elif os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            raise RuntimeError("PYTORCH_NO_CUDA_MEMORY_CACHING turns its counters off")
        elif any(re.search(r"expandable_segments\s*:\s*True", os.getenv(name, "")) for name in _SETTINGS):
            self.is_expandable, self.shortfall = True, EXPANDABLE

    def counters(self, index: int) -> Counters:
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        if not self.reports_events:  # cudaMallocAsync copies allocated into active, and leaves the rest at 0
            return _counters(stats, ("allocated", "reserved"))
        counters = _counters(stats, ("allocated", "active", "reserved"))
        counters.extras["alloc_retries"] = stats["num_alloc_retries"]
        if not self.is_expandable:
            counters.extras["inactive_split"] = stats["inactive_split_bytes"]["all"]["current"]
        return counters

    def pinned_bytes(self) -> int | None:
        """All that the host allocator holds, its cache included. Torch 2.6 does not count it."""
        stats: dict[str, Any] = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
        held = stats.get("reserved_bytes") or stats.get("allocated_bytes")  # the name depends on the release
        return held.get("current") if held else None


class Xpu(Backend):
    """Intel's GPUs."""

    kind = "xpu"

    def indices(self) -> Iterable[int]:
        return range(torch.xpu.device_count() if torch.xpu.is_initialized() else 0)

    def counters(self, index: int) -> Counters:
        return _counters(torch.xpu.memory_stats_as_nested_dict(index), ("allocated", "active", "reserved"))


class Mps(Backend):
    """Apple's GPUs."""

    kind = "mps"
    reports_events = False

    def __init__(self) -> None:
        self._has_peaks: bool | None = None

    def indices(self) -> Iterable[int]:
        return (0,)

    def _learn_mode(self, allocated: int) -> None:
        self._has_peaks = False
        with suppress(AttributeError, RuntimeError, KeyError):  # older torch keeps no peaks for MPS
            self._has_peaks = _C._accelerator_getDeviceStats(0)["allocated_bytes"]["all"]["peak"] >= allocated
        self.shortfall = "MPS reports no single allocations. " + (
            _NO_TRACES
            if self._has_peaks
            else "This torch keeps no peak for it either, so steps have only their levels at both ends."
        )

    def counters(self, index: int) -> Counters:
        allocated, driver = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        if allocated and self._has_peaks is None:
            self._learn_mode(allocated)
        if not self._has_peaks:
            return Counters({"allocated": (allocated, None), "reserved": (driver, None)}, {})
        counters = _counters(_C._accelerator_getDeviceStats(index), ("allocated", "reserved"))
        if (outside := driver - counters.levels["reserved"][0]) >= 0:
            counters.extras["outside"] = outside
        return counters

    def reset_peaks(self, index: int) -> None:
        if self._has_peaks:
            _C._accelerator_resetPeakStats(index)

    def total_bytes(self, index: int) -> int:
        return int(torch.mps.recommended_max_memory())


def backends() -> list[Backend]:
    """Those that this build of torch has."""
    built = (
        (Cuda, torch.backends.cuda.is_built()),
        (Xpu, getattr(_C, "_has_xpu", False)),
        (Mps, torch.backends.mps.is_built() and torch.backends.mps.is_available()),
    )
    return [backend() for backend, is_built in built if is_built]
