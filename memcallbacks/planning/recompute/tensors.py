"""Looks at tensors without keeping their memory, and without showing up in a dispatch mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

_SAMPLE_SIZE = 32


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own calls on plain tensors from subclasses and dispatch modes."""
    # A dispatch mode runs below the layer that makes a detached tensor share its version counter.
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
    ):
        yield


def tensors_among(values: Iterable[object]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage, sizes and strides say all that there is to say about it."""
    with torch._C.DisableTorchFunction():
        return (
            type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and not tensor._is_zerotensor()
            and torch._C._has_storage(tensor)
        )


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """The same data and version counter, with no tie to the graph, which would make a cycle."""
    if not is_plain(tensor):
        return tensor.detach()
    with unobserved():
        return tensor.detach()


def version_of(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else tensor._version


class VersionCheck:
    """Tells whether a tensor was changed in place since now."""

    __slots__ = ("_counter", "_version")

    def __init__(self, tensor: torch.Tensor, *, keep: bool = True) -> None:
        self._version = version_of(tensor)
        self._counter = tensor
        if not keep:
            self._counter = detached(tensor)
            if is_plain(tensor):
                with unobserved():
                    if not tensor.is_inference():
                        self._counter.data = tensor.new_empty(0)  # the version counter stays

    def changed(self) -> bool:
        return version_of(self._counter) != self._version


class Fingerprint:
    """A few of a tensor's numbers, to recognise it by when it is rebuilt."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = np.empty(0)
        with unobserved():
            # A GPU kernel may add in another order each time.
            self._tolerance = 0.0 if tensor.device.type == "cpu" else 0.02
            # Kernels save their scratch space as integers, and leave parts of it unwritten.
            if tensor.numel() and tensor.is_floating_point() and tensor.element_size() > 1:
                stride = (tensor.numel() // _SAMPLE_SIZE + 1) | 1
                places = torch.arange(0, tensor.numel(), stride, device=tensor.device)
                self._values = np.nan_to_num(tensor.detach().take(places).tolist(), posinf=0, neginf=0)

    def matches(self, other: "Fingerprint") -> bool:
        scale = np.abs(self._values).max(initial=0)
        return bool(np.all(np.abs(self._values - other._values) <= self._tolerance * scale))
