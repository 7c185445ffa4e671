"""The options that every adapter takes, checked once."""

import numbers
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from memcallbacks.errors import UsageError

Stage = Literal["train", "val", "test", "predict", "sanity"]
STAGES: tuple[Stage, ...] = get_args(Stage)
EngineName = Literal["native", "profiler"]
ENGINE_VARIABLE, MEMORY_VARIABLE = "MEMCALLBACKS_ENGINE", "MEMCALLBACKS_RECORDER_MEMORY"
CARD_VARIABLE = "MEMCALLBACKS_SIMULATED_CARD"  # its name, in a process that runs on the simulated GPU
OUTGROWN = (
    f"Its events outgrew the recorder's memory, though its levels and peak are exact. Set {MEMORY_VARIABLE} "
    "to more, such as 256MiB; or if a block holds a whole loop, put `tracker.step()` around each iteration."
)


@dataclass(kw_only=True)
class Options:
    """A tracker's options. `Adapter.__init__` says what each one means."""

    trace: str | Collection[int] = "auto"
    dirpath: str | os.PathLike[str] | None = None
    devices: Collection[Any] | None = None
    reset_peaks: bool = True
    python_heap: bool = False
    driver_peak: bool = False
    nvtx: bool = False
    verbose: bool = True
    engine: str = "auto"

    def __post_init__(self) -> None:
        self.trace = _checked_trace(self.trace)
        self.engine = checked_engine(self.engine, "engine")
        self.dirpath = None if self.dirpath is None else _checked_folder(self.dirpath)
        if self.devices is not None:
            several = isinstance(self.devices, Iterable) and not isinstance(self.devices, str)
            self.devices = [device_label(device) for device in (self.devices if several else [self.devices])]
        for name in ("reset_peaks", "python_heap", "driver_peak", "nvtx", "verbose"):
            if not isinstance(value := getattr(self, name), bool):
                raise UsageError(f"{name}={value!r} is not valid. Pass True or False.")


def options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options among a constructor's `locals()`. Its signature spells them out, for editors and YAML."""
    return {option.name: arguments[option.name] for option in fields(Options)}


def device_label(device: Any) -> str:
    """ "cpu" or "cuda:1", from a string or a `torch.device`."""
    match = re.fullmatch(r"(cpu|cuda|xpu|mps)(?::(\d+))?", str(device))
    if match is None:
        raise UsageError(f"{device!r} is not a device. Name it as torch does, such as 'cpu' or 'cuda:1'.")
    return "cpu" if match[1] == "cpu" else f"{match[1]}:{int(match[2] or 0)}"


def is_index(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def checked_engine(engine: Any, given_as: str) -> str:
    if not isinstance(engine, str) or engine not in ("auto", *get_args(EngineName)):
        raise UsageError(f"{given_as}={engine!r} is not valid. Choose 'auto', 'native' or 'profiler'.")
    return str(engine)


def _checked_trace(trace: Any) -> str | Collection[int]:
    if isinstance(trace, str):
        if trace in ("auto", "all", "none"):
            return trace
    elif isinstance(trace, range):
        if not trace or min(trace[0], trace[-1]) >= 0:
            return trace
    elif isinstance(trace, Collection) and all(map(is_index, trace)):
        return frozenset(map(int, trace))
    raise UsageError(
        f"trace={trace!r} is not valid. Pass 'auto', 'all', 'none', or a list or range of steps from 0."
    )


def _checked_folder(dirpath: Any) -> str:
    if not isinstance(dirpath, str | os.PathLike) or not os.fspath(dirpath):
        raise UsageError(f"dirpath={dirpath!r} is not a path. Pass the folder to store the run in, or None.")
    path = os.path.expanduser(os.fspath(dirpath))
    if os.path.isfile(path):
        raise UsageError(f"dirpath={path!r} is a file. Pass a folder.")
    return path
