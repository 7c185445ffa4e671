"""Reads an exception: whether memory ran out, and the figures in its message."""

import re
from dataclasses import replace
from typing import Any

import torch

from memcallbacks.store.notes import Oom
from memcallbacks.units import parse_size

_SIZE = r"(\d+(?:\.\d+)? ?(?:[KMGT]i?B|bytes))"
_DEVICE_SIGNS = {
    "cpu": r"DefaultCPUAllocator: (can't allocate memory|not enough memory)|std::bad_alloc|"
    r"Cannot allocate memory",
    "mps": r"MPS backend out of memory",
    "xpu": r"XPU out of memory",
    "cuda": r"(CUDA|HIP)( error:)? out of memory|would exceed allowed memory|"
    r"CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
}
_FIGURES = {
    "requested_bytes": rf"(?:[Tt]ried to allocate|Unable to allocate|Requested *:) {_SIZE}",
    "allocated_bytes": rf"{_SIZE} is allocated by PyTorch|(?:MPS allocated|Currently allocated *): {_SIZE}",
    "cached_bytes": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "free_bytes": rf"of which {_SIZE} is free|Free \(according to CUDA\): {_SIZE}",
    "capacity_bytes": rf"total capaci?ty of {_SIZE}|(?:max allowed|Device limit *): {_SIZE}",
}
_ALLOWED = rf"{_SIZE} allowed;"  # the share that `set_per_process_memory_fraction` leaves


def find_oom(error: BaseException | None) -> tuple[BaseException, Oom] | None:
    """The out-of-memory error that `error` is or was raised from, and what its message says."""
    for _ in range(4):
        if error is None:
            break
        # NumPy's MemoryError builds its text on demand.
        is_numpys = type(error).__module__.startswith("numpy")
        text = str(error) if is_numpys else " ".join(part for part in error.args if type(part) is str)
        kind = next((kind for kind, sign in _DEVICE_SIGNS.items() if re.search(sign, text)), None)
        is_oom = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_oom or (kind and isinstance(error, RuntimeError)):
            kind = kind or ("cpu" if isinstance(error, MemoryError) else "cuda")
            return error, replace(_figures(kind, text), error=f"{type(error).__name__}: {text}"[:2000])
        error = error.__cause__
    return None


def _figures(kind: str, text: str) -> Oom:
    index = re.search(r"\b(?:GPU|on device) (\d+)", text)
    facts: dict[str, Any] = {}
    for name, pattern in [*_FIGURES.items(), ("capacity_bytes", _ALLOWED)]:
        if match := re.search(pattern, text):
            size = next(filter(None, match.groups()))
            facts[name] = parse_size(re.sub(r"([KMGT])B", r"\1iB", size))  # MPS writes GB and means GiB
    if (cached := facts.pop("cached_bytes", None)) is not None and "allocated_bytes" in facts:
        facts["reserved_bytes"] = facts["allocated_bytes"] + cached
    return Oom(device="cpu" if kind == "cpu" else f"{kind}:{index[1]}" if index else kind, **facts)
