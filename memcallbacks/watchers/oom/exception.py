"""Reads an exception: whether memory ran out, and the figures in its message."""

import errno
import re
from dataclasses import replace
from typing import Any

import torch

from memcallbacks.store.notes import Oom
from memcallbacks.units import parse_size

_SIZE = r"(\d+(?:\.\d+)? ?(?:[KMGT]i?B|bytes))"
_HOST = Oom(device="cpu")
_CUDA_LIBRARY = Oom(device="cuda", stated_cause="outside")
# Words that say that memory ran out, and what they tell. The first that match count.
_SIGNS = {
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory": _HOST,
    r"_HOST_ALLOCATION_FAILED|UR_RESULT_ERROR_OUT_OF_HOST_MEMORY|Failed to CUDA host alloc": _HOST,
    r"MPS backend out of memory": Oom(device="mps"),
    r"Invalid buffer size: [\d.]+ [MG]i?B": Oom(device="mps", stated_cause="request"),
    r"XPU out of memory": Oom(device="xpu"),
    r"UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY": Oom(device="xpu", stated_cause="outside"),
    r"(CUDA|HIP) out of memory\. Tried to allocate more than 1EB": Oom(device="cuda", stated_cause="request"),
    r"(CUDA|HIP) out of memory": Oom(device="cuda"),
    # cudaMallocAsync's. Its figures may be missing.
    r"(?m)would exceed allowed memory|Allocation on device *$": Oom(device="cuda"),
    r"(CUDA|HIP)( driver)? error: out of memory|CUDA_ERROR_OUT_OF_MEMORY": _CUDA_LIBRARY,
    r"Triton Error \[(CUDA|HIP)\]: .*out of memory|CUDA ran out of memory outside": _CUDA_LIBRARY,
    r"(Cuda|HIP) failure (\d+ )?'out of memory'|Failed to CUDA [cm]alloc": _CUDA_LIBRARY,  # NCCL
    r"\b(CU|HIP)[A-Z_]+_ALLOC(ATION)?_FAILED|miopenStatusAllocFailed": _CUDA_LIBRARY,
}
# Back ends that are no part of torch, such as Ascend's NPU, copy the words of CUDA's allocator.
_OTHER_BACK_END = r"\b(?!GPU)([A-Z]+) out of memory\. Tried to allocate"
_ASKED = r"[Tt]ried to allocate|Unable to allocate|Requested(?: size)? *:|buffer size:|Failed to CUDA [a-z ]+"
_FIGURES = {
    "requested_bytes": rf"(?:{_ASKED}) {_SIZE}",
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
        if note := _recognize(error, text):
            device, message = _with_index(note.device, text), f"{type(error).__name__}: {text}"[:2000]
            return error, replace(note, device=device, error=message, **_figures(text))
        error = error.__cause__
    return None


def _recognize(error: BaseException, text: str) -> Oom | None:
    """What an error's words or else its type tell, if they say that memory ran out."""
    if isinstance(error, RuntimeError | MemoryError):
        if told := next((note for sign, note in _SIGNS.items() if re.search(sign, text)), None):
            return told
        if match := re.search(_OTHER_BACK_END, text):
            return Oom(device=match[1].lower())
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return _HOST
    return Oom() if isinstance(error, torch.OutOfMemoryError) else None


def _with_index(kind: str | None, text: str) -> str | None:
    if kind is None or kind == "cpu":
        return kind
    index = re.search(rf"(?:\bGPU|\bon device|\({kind.upper()}) (\d+)", text)
    return f"{kind}:{index[1]}" if index else kind


def _figures(text: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for name, pattern in [*_FIGURES.items(), ("capacity_bytes", _ALLOWED)]:
        if match := re.search(pattern, text):
            size = next(filter(None, match.groups()))
            facts[name] = parse_size(re.sub(r"([KMGT])B", r"\1iB", size))  # MPS writes GB and means GiB
    if (cached := facts.pop("cached_bytes", None)) is not None and "allocated_bytes" in facts:
        facts["reserved_bytes"] = facts["allocated_bytes"] + cached
    if "reserved_bytes" in facts and "free_bytes" in facts and re.search(_ALLOWED, text):
        room = max(facts["capacity_bytes"] - facts["reserved_bytes"], 0)
        facts |= {"free_bytes": min(facts["free_bytes"], room), "is_capped": room < facts["free_bytes"]}
    return facts
