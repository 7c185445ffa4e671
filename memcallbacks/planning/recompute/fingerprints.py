"""Checksums of whole tensors, which make no large temporary and never wait for a device."""

import zlib
from collections.abc import Sequence
from math import gcd
from types import SimpleNamespace

import numpy as np
import torch

from memcallbacks.planning.recompute.tensors import is_plain, unobserved

_HOST_LANES = 509  # a prime, so that rows which change places also change lanes
_DEVICE_LANES = 64  # as many as fit in the allocator's smallest block
_SAMPLE_SIZE = 32
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # the shape and the byte strides of a tensor's words


class Fingerprint:
    """Sums of a tensor's bits, taken as integers: any order of adding gives the same, and NaN is a value.

    On the CPU it takes nothing from torch's allocator. On a device it is two small tensors, which stay there.
    """

    __slots__ = ("_layout", "_sample", "_sums")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._layout: _Layout | None = None
        self._sums: int | torch.Tensor = 0
        self._sample: torch.Tensor | None = None
        with torch._C.DisableTorchFunction():
            if not _has_values(tensor):
                return
            self._layout = _words_of(tensor)
            if is_on_host(tensor):
                self._sums = _host_sums(tensor, self._layout)
            else:
                with unobserved():
                    self._sums = _device_sums(tensor, self._layout)
                    self._sample = _sample(tensor, self._layout)

    @property
    def on_device(self) -> bool:
        return type(self._sums) is not int

    def matches(self, other: "Fingerprint") -> bool:
        """Whether no difference shows. On a device, this waits for it."""
        if self._layout != other._layout:  # the copy of a buffer with gaps has none
            return True
        if self.on_device or other.on_device:
            return not differences([(self, other)])[0]
        return bool(self._sums == other._sums)

    def is_far_from(self, other: "Fingerprint") -> bool:
        """Whether most values differ by far more than rounding explains. Only a device takes the sample."""
        if self._sample is None or other._sample is None:
            return False
        with unobserved(), np.errstate(all="ignore"):
            first, second = np.array(self._sample.tolist()), np.array(other._sample.tolist())
            return bool(np.median(np.abs(first - second)) > 0.1 * np.abs(first).mean())


def differences(pairs: Sequence[tuple[Fingerprint, Fingerprint]]) -> list[bool]:
    """Which of these pairs differ, with one read from each device."""
    found = [False] * len(pairs)
    by_device: dict[torch.device, dict[int, tuple[torch.Tensor, torch.Tensor]]] = {}
    with unobserved():
        for index, (first, second) in enumerate(pairs):
            if first._layout != second._layout:
                continue
            if isinstance(first._sums, torch.Tensor) and isinstance(second._sums, torch.Tensor):
                by_device.setdefault(first._sums.device, {})[index] = first._sums, second._sums
            else:
                found[index] = first.on_device != second.on_device or bool(first._sums != second._sums)
        for sums in by_device.values():
            parts = [part.view(torch.uint8) for pair in sums.values() for part in pair]
            read, start = torch.cat(parts).cpu().numpy().tobytes(), 0
            for index, (part, _) in sums.items():
                middle, end = start + part.nbytes, start + 2 * part.nbytes
                found[index], start = read[start:middle] != read[middle:end], end
    return found


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _has_values(tensor: torch.Tensor) -> bool:
    if not is_plain(tensor) or tensor.is_meta or not tensor.numel():
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing may be read back
        return False
    return tensor.untyped_storage().nbytes() > 0  # FSDP frees storages under their tensors


def _words_of(tensor: torch.Tensor) -> _Layout:
    """A tensor's own bytes in the order of memory, as the widest integers and the fewest dimensions."""
    size = tensor.element_size()
    lengths, strides = [size], [1]  # in bytes, from the inside out
    if tensor.is_contiguous():
        lengths[0] *= tensor.numel()
    else:
        for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride * size == lengths[-1] * strides[-1]:
                lengths[-1] *= length
            elif stride and length > 1:
                lengths.append(length)
                strides.append(stride * size)
    word = gcd(8, tensor.storage_offset() * size, lengths[0], *strides[1:])
    lengths[0], strides[0] = lengths[0] // word, word
    return tuple(lengths[::-1]), tuple(strides[::-1])


def _host_sums(tensor: torch.Tensor, layout: _Layout) -> int:
    shape, strides = layout
    # `tensor.numpy()` would forbid resizing the storage from then on, which FSDP needs.
    memory = {"data": (tensor.data_ptr(), True), "shape": shape, "strides": strides, "version": 3}
    words = np.asarray(SimpleNamespace(__array_interface__=memory | {"typestr": f"=u{strides[-1]}"}))
    if len(shape) > 1:
        return zlib.crc32(np.add.reduce(words, shape.index(max(shape)), np.uint64).tobytes())
    cut = (shape[0] - 1) // _HOST_LANES * _HOST_LANES
    rest = zlib.crc32(words[cut:].data)
    if not cut:
        return rest
    return zlib.crc32(np.add.reduce(words[:cut].reshape(-1, _HOST_LANES), 0, np.uint64).data, rest)


def _device_sums(tensor: torch.Tensor, layout: _Layout) -> torch.Tensor:
    """Sums of consecutive stretches. Interleaved lanes, or a wider type, would take megabytes of scratch."""
    shape, strides = layout
    word, lanes = strides[-1], gcd(shape[0], _DEVICE_LANES)
    shape, strides = (lanes, shape[0] // lanes, *shape[1:]), (shape[0] // lanes * strides[0], *strides)
    offset = tensor.storage_offset() * tensor.element_size() // word
    words = torch.empty(0, dtype=_WORDS[word], device=tensor.device)
    words.set_(tensor.untyped_storage(), offset, shape, [stride // word for stride in strides])
    return words.sum(tuple(range(1, len(shape))), dtype=words.dtype)


def _sample(tensor: torch.Tensor, layout: _Layout) -> torch.Tensor | None:
    shape, strides = layout
    step = shape[-1] * strides[-1] // tensor.element_size() // _SAMPLE_SIZE
    if not step or not tensor.is_floating_point() or tensor.element_size() == 1:
        return None
    odd_step = (step - 1) | 1  # an even one may stay in a single column
    return torch.Tensor.detach(tensor).as_strided((_SAMPLE_SIZE,), (odd_step,)).clone()
