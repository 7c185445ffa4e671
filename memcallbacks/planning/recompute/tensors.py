"""Looks at tensors without keeping their memory, and without showing up in a dispatch mode."""

from collections.abc import Iterable

import torch

_VERSIONING = torch._C.DispatchKey.ADInplaceOrView
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


class unobserved:
    """Hides our own calls on plain tensors from subclasses and dispatch modes. A class, for speed."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        # A dispatch mode runs below the layer that makes a detached tensor share its version counter.
        self._guards = (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._SetExcludeDispatchKeyGuard(_VERSIONING, False),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def tensors_among(values: Iterable[object]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage, sizes and strides say all that there is to say about it."""
    with torch._C.DisableTorchFunction():
        return (
            type(tensor).__torch_dispatch__ is _NO_DISPATCH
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
        return torch.Tensor.detach(tensor)  # a subclass may have its own


def twin_of(tensor: torch.Tensor) -> torch.Tensor:
    """A detached tensor of the same class, which needs a gradient if this one does. It has no attributes."""
    if not is_plain(tensor):
        return tensor.detach().requires_grad_(tensor.requires_grad)
    with unobserved():
        return torch.Tensor._make_subclass(type(tensor), tensor, tensor.requires_grad)


def version_of(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else tensor._version


class VersionCheck:
    """Tells whether a tensor was changed in place since now."""

    __slots__ = ("_counter", "_version")

    def __init__(self, tensor: torch.Tensor, *, keep: bool = True) -> None:
        self._version = version_of(tensor)
        self._counter = tensor
        if not keep and is_plain(tensor):
            with unobserved():
                self._counter = torch.Tensor.detach(tensor)
                if not tensor.is_inference():
                    self._counter.data = self._counter.new_empty(0)  # the version counter stays
        elif not keep:
            self._counter = tensor.detach()

    def changed(self) -> bool:
        return version_of(self._counter) != self._version


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Where in its storage a tensor's first byte is, and where its last ends."""
    with torch._C.DisableTorchFunction():
        start = int(tensor.storage_offset())
        reach = sum(
            (length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return start * tensor.element_size(), (start + reach + 1) * tensor.element_size()
