"""The counters of the accelerators that the process uses. Reading them makes no context and waits for nothing."""

from collections import defaultdict
from collections.abc import Collection

import torch

from memcallbacks.capture.gauges import HighWater, Key, Sample
from memcallbacks.events.model import Trace
from memcallbacks.options import Options

_LEVELS = ("allocated", "active", "reserved")


class AcceleratorMeter:
    """Gauges `allocated`, `active` and `reserved` of each device, and the extras that rows.py names."""

    def __init__(self, options: Options, *, reset_peaks: bool) -> None:
        self.devices: list[str] = []  # those seen in use so far
        self._wanted: Collection[str] | None = options.devices
        self._reset_peaks = reset_peaks
        self._waters: dict[Key, HighWater] = defaultdict(HighWater)

    def read(self) -> Sample:
        sample: Sample = {}
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            device = f"cuda:{index}"
            if self._wanted is not None and device not in self._wanted:
                continue
            stats = torch.cuda.memory_stats_as_nested_dict(index)
            known = device in self.devices
            if not known and not stats["reserved_bytes"]["all"]["peak"]:
                continue
            for name in _LEVELS:
                counter = stats[f"{name}_bytes"]["all"]
                sample[device, name] = self._waters[device, name].gauge(
                    counter["current"], counter["peak"], was_reset=known and self._reset_peaks
                )
            if not known:
                self.devices.append(device)
            if self._reset_peaks:
                torch.cuda.reset_peak_memory_stats(index)
        return sample

    def begin_trace(self) -> None:
        """A detailed recording is about to open."""

    def end_trace(self, trace: Trace | None) -> None:
        """It has closed, or was lost (None). Add what the profiler cannot know to the trace."""

    def close(self) -> None:
        pass
