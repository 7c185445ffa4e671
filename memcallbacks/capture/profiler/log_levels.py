"""Keeps the profiler's C++ log lines off stderr.

Both switches are integers that torch's libraries export. Where one is missing, it costs a line of noise.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from memcallbacks.capture.torch_private import c10_log_level, exported

_KINETO_SILENT = 6
_KINETO_DEFAULT = 4  # what Kineto's first use turns an untouched level of 0 into
_C10_ERRORS_ONLY = 2


@contextmanager
def quiet_profiler() -> Iterator[None]:
    """Silence the profiler's warnings; and Kineto's start and stop lines, unless the user chose a level."""
    level = exported(ctypes.c_int, "libtorch_cpu", "_ZN9libkineto6Logger14severityLevel_E")
    if level is None or "KINETO_LOG_LEVEL" in os.environ:
        level = ctypes.c_int()
    mute = WarningMute()
    before, level.value = level.value, _KINETO_SILENT
    mute.on()
    try:
        yield
    finally:
        mute.off()
        level.value = before or _KINETO_DEFAULT


class WarningMute:
    """Silences c10's warnings, such as the one at the free of a block older than the recording."""

    _on: ClassVar[set["WarningMute"]] = set()  # they overlap in any order
    _before = 0

    def on(self) -> None:
        if not self._on:
            level = c10_log_level()
            WarningMute._before, level.value = level.value, max(level.value, _C10_ERRORS_ONLY)
        self._on.add(self)

    def off(self) -> None:
        if self in self._on:
            self._on.remove(self)
            if not self._on:
                c10_log_level().value = self._before
