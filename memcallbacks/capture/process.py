"""The whole process's memory: its resident set, and Python's heap."""

import os
import sys
import tracemalloc
from contextlib import suppress

import psutil

from memcallbacks.capture.gauges import PROCESS, HighWater, Meter, Sample

RSS, HEAP = (PROCESS, "rss"), (PROCESS, "heap")


def process_meters(*, reset_peaks: bool, python_heap: bool) -> list[Meter]:
    try:
        rss: Meter = LinuxRssMeter(reset_peaks)
    except (OSError, ValueError):
        rss = PortableRssMeter()
    return [rss, HeapMeter(reset_peaks)] if python_heap else [rss]


class LinuxRssMeter:
    """The kernel's own high-water mark sees every spike, which no sampling thread does."""

    def __init__(self, reset_peaks: bool) -> None:
        self._water = HighWater()
        self._was_reset = False
        self._clear_refs: int | None = None
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        try:
            self._level_and_mark()
        except ValueError:  # a sandbox's kernel may lack the mark
            self.close()
            raise
        if reset_peaks:
            with suppress(OSError):
                self._clear_refs = os.open("/proc/self/clear_refs", os.O_WRONLY)

    def _level_and_mark(self) -> tuple[int, int]:
        status = os.pread(self._status, 65536, 0)
        start = status.index(b"VmHWM:")
        _, mark, _, _, level, _ = status[start : start + 80].split(None, 5)
        return int(level) * 1024, int(mark) * 1024

    def read(self) -> Sample:
        gauge = self._water.gauge(*self._level_and_mark(), was_reset=self._was_reset)
        if self._clear_refs is not None:
            try:
                self._was_reset = bool(os.write(self._clear_refs, b"5"))
            except OSError:
                self._was_reset = False
        return {RSS: gauge}

    def close(self) -> None:
        for descriptor in (self._status, self._clear_refs):
            if descriptor is not None:
                os.close(descriptor)


class PortableRssMeter:
    """macOS and Windows keep a high-water mark that cannot be reset, so only a new record is exact."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._water = HighWater()

    def read(self) -> Sample:
        info = self._process.memory_info()
        mark = getattr(info, "peak_wset", None)
        if mark is None:
            import resource  # Windows has none

            mark = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
                1 if sys.platform == "darwin" else 1024
            )
        return {RSS: self._water.gauge(info.rss, mark, was_reset=False)}

    def close(self) -> None:
        pass


class HeapMeter:
    """Python's own objects, through tracemalloc. It sees NumPy arrays, but not tensors."""

    def __init__(self, reset_peaks: bool) -> None:
        self._reset_peaks = reset_peaks
        self._water = HighWater()
        self._is_ours = not tracemalloc.is_tracing()
        if self._is_ours:
            tracemalloc.start()

    def read(self) -> Sample:
        if not tracemalloc.is_tracing():
            return {}
        reset = self._reset_peaks or self._is_ours
        gauge = self._water.gauge(*tracemalloc.get_traced_memory(), was_reset=reset)
        if reset:
            tracemalloc.reset_peak()
        return {HEAP: gauge}

    def close(self) -> None:
        if self._is_ours:
            tracemalloc.stop()
