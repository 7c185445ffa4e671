"""NVIDIA's driver's view of a GPU, through NVML: it sees the context, NCCL's buffers and other processes."""

import os
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from memcallbacks.capture.readings import Reading
from memcallbacks.units import max_known

_REFRESH_S = 1.0  # a query can take milliseconds
_SAMPLE_EVERY_S = 0.02


class _Usage(NamedTuple):
    """The bytes that the driver counts for this process, and for the whole device."""

    process: int | None = None
    device: int | None = None


class _Gpu:
    """One GPU's handle, and its last and highest usage."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self.usage = self.peak = _Usage()
        self.read_at, self.reserved = float("-inf"), 0

    def query(self) -> _Usage:
        """The usage now. A container may hide the process's own, and Windows lists no sizes."""
        process = device = None
        with suppress(self._nvml.NVMLError):
            device = self._memory_info().used
        with suppress(self._nvml.NVMLError):
            listed = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            process = next((each.usedGpuMemory for each in listed if each.pid == os.getpid()), None)
        return _Usage(process, device)

    def _memory_info(self) -> Any:
        """The figures that nvidia-smi shows. The call's first version counts the driver's reserve as used."""
        try:
            return self._nvml.nvmlDeviceGetMemoryInfo(self._handle, self._nvml.nvmlMemory_v2)
        except self._nvml.NVMLError:  # an old driver
            return self._nvml.nvmlDeviceGetMemoryInfo(self._handle)


class Driver:
    """Reads the driver's figures. With `sample_peaks`, a thread finds the highest between two readings."""

    def __init__(self, *, sample_peaks: bool) -> None:
        self._sample_peaks = sample_peaks
        self._nvml: Any = None
        self._gpus: dict[int, _Gpu] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, index: int) -> bool:
        """Begin to watch a CUDA device that is in use. Returns whether the driver knows it."""
        handle = None if torch.version.hip else self._handle(index)
        if handle is None:
            return False
        self._gpus[index] = _Gpu(self._nvml, handle)
        if self._sample_peaks and self._thread is None:
            self._thread = threading.Thread(target=self._sample, name="memcallbacks-driver", daemon=True)
            self._thread.start()
        return True

    def _handle(self, index: int) -> Any:
        """A device's handle, by its UUID: NVML has its own order, and ignores `CUDA_VISIBLE_DEVICES`."""
        with suppress(Exception):  # it is not installed, or there is no driver library to load
            if self._nvml is None:
                import pynvml

                pynvml.nvmlInit()
                self._nvml = pynvml
            uuid = torch.cuda.get_device_properties(index).uuid
            for prefix in ("GPU", "MIG"):
                with suppress(self._nvml.NVMLError):
                    return self._nvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
        return None

    def read(self, index: int, reserved: int) -> dict[str, Reading]:
        """A device's figures. They are renewed once the allocator has grown or shrunk, or after a second."""
        gpu = self._gpus.get(index)
        if gpu is None:
            return {}
        if (now := time.monotonic()) > gpu.read_at + _REFRESH_S or reserved != gpu.reserved:
            gpu.usage, gpu.read_at, gpu.reserved = gpu.query(), now, reserved
            self._note(gpu, gpu.usage)
        process, device = gpu.usage
        readings = {
            "outside": Reading(process - reserved if process is not None and process >= reserved else None),
            "device_used": Reading(device),
        }
        if self._sample_peaks:
            with self._lock:
                peak, gpu.peak = gpu.peak, gpu.usage
            readings["driver"] = Reading(process, peak.process, False)
            readings["device_used"] = Reading(device, peak.device, False)
        return readings

    def _note(self, gpu: _Gpu, usage: _Usage) -> None:
        with self._lock:
            gpu.peak = _Usage(*map(max_known, zip(gpu.peak, usage, strict=True)))

    def _sample(self) -> None:
        while not self._closed.wait(_SAMPLE_EVERY_S):
            for gpu in list(self._gpus.values()):
                self._note(gpu, gpu.query())

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
        if nvml := self._nvml:
            self._nvml, self._gpus = None, {}
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()  # it counts its users, so the user's own session stays open
