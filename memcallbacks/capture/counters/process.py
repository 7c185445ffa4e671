"""The whole process's memory: its resident set, malloc's heap and Python's."""

import ctypes
import mmap
import os
import re
import sys
import tracemalloc
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from memcallbacks.capture.readings import PROCESS, HighWater, Meter, Sample

if sys.platform != "win32":
    import resource

RSS, HEAP = (PROCESS, "rss"), (PROCESS, "heap")


def process_meters(*, reset_peaks: bool, python_heap: bool) -> list[Meter]:
    try:
        rss: Meter = LinuxRssMeter(reset_peaks)
    except (OSError, ValueError):
        rss = PortableRssMeter()
    return [rss, HeapMeter(reset_peaks)] if python_heap else [rss]


def _max_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class LinuxRssMeter:
    """Reads RSS and the kernel's high-water mark, which sees spikes that a sampling thread would miss."""

    def __init__(self, reset_peaks: bool) -> None:
        self._high_water = HighWater()
        self._clear_refs: int | None = None
        with ExitStack() as stack:

            def opened(name: str, flags: int) -> int:
                descriptor = os.open(f"/proc/self/{name}", flags)
                stack.callback(os.close, descriptor)
                return descriptor

            self._status, self._statm = opened("status", os.O_RDONLY), opened("statm", os.O_RDONLY)
            self._mark_in_status()  # a sandbox's kernel may lack it
            if reset_peaks:
                with suppress(OSError):
                    self._clear_refs = opened("clear_refs", os.O_WRONLY)
            self._close = stack.pop_all().close
        self._reset()
        self._inherited = _max_rss()

    def _mark_in_status(self) -> int:
        status = os.pread(self._status, 65536, 0)
        return int(status[status.index(b"VmHWM:") :].split(None, 2)[1]) * 1024

    def _reset(self) -> bool:
        try:
            return self._clear_refs is not None and bool(os.write(self._clear_refs, b"5"))
        except OSError:
            return False

    def read(self) -> Sample:
        level = int(os.pread(self._statm, 256, 0).split()[1]) * mmap.PAGESIZE
        # `ru_maxrss` is the same mark at a fifth of the cost, but never falls below the parent process's.
        if (mark := _max_rss()) <= self._inherited:
            mark = self._mark_in_status()
        self._high_water.see(level, mark)
        if self._reset():
            self._high_water.mark = 0
        return {RSS: self._high_water.reading()}

    def close(self) -> None:
        self._close()


class PortableRssMeter:
    """Reads RSS on macOS and Windows. Their mark cannot be reset, so only a new record is exact."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._high_water = HighWater()

    def read(self) -> Sample:
        info = self._process.memory_info()
        self._high_water.see(info.rss, getattr(info, "peak_wset", None) or _max_rss())
        return {RSS: self._high_water.reading()}

    def close(self) -> None:
        pass


class HeapMeter:
    """Python's own objects, through tracemalloc. It sees NumPy arrays, but not tensors."""

    def __init__(self, reset_peaks: bool) -> None:
        self._reset_peaks = reset_peaks
        self._high_water = HighWater()
        self._is_ours = not tracemalloc.is_tracing()
        if self._is_ours:
            tracemalloc.start()

    def read(self) -> Sample:
        if not tracemalloc.is_tracing():
            return {}
        self._high_water.see(*tracemalloc.get_traced_memory())
        if self._reset_peaks or self._is_ours:
            tracemalloc.reset_peak()
            self._high_water.mark = 0
        return {HEAP: self._high_water.reading()}

    def close(self) -> None:
        if self._is_ours:
            tracemalloc.stop()


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


@cache
def _mallinfo() -> Any:
    with suppress(OSError, AttributeError, TypeError):  # only glibc has it, from 2.33 on
        return ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))
    return None


def malloc_bytes() -> tuple[int, int] | None:
    """The bytes that malloc has handed out, and those in its free lists, which it walks to answer."""
    info = _mallinfo() and _mallinfo()()
    return (info.uordblks + info.hblkhd, info.fordblks) if info and info.arena else None


def data_and_code_bytes() -> tuple[int, int] | None:
    """The private addresses for data or generated code, and those for code. oneDNN maps some for a kernel."""
    with suppress(OSError):
        spans = re.findall(rb"\n(\w+)-(\w+) r(.)xp 0+ 00:00 0 *(?=\n)", Path("/proc/self/maps").read_bytes())
        sizes = [(int(end, 16) - int(start, 16), write) for start, end, write in spans]
        # oneDNN 3.14 makes its code read-only, which the system no longer counts as data.
        data = psutil.Process().memory_info().data + sum(size for size, write in sizes if write == b"-")
        return data, sum(size for size, _ in sizes)
    return None
