"""Tells the recorder where this torch keeps things, by looking for known values in real objects."""

import ctypes
import sys
from typing import Any

import torch

from memcallbacks.capture.native import _recorder
from memcallbacks.events.user_code import LIBRARY_PARTS

_SEQUENCE, _SHAPE = 0x5EC0DE5EC0DE, (3, 5, 7)

# By their number in C++, which a dtype holds right after its header.
DTYPES = {
    ctypes.c_int8.from_address(id(dtype) + object.__basicsize__).value: dtype
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
}


def _offset(address: int, words: int, *wanted: int) -> int:
    found = list((ctypes.c_uint64 * words).from_address(address))
    for index in range(words):
        if tuple(found[index : index + len(wanted)]) == wanted:
            return 8 * index
    raise LookupError("this torch lays out its tensors in another way")


def measure() -> None:
    """Raises LookupError if something is not found. Call it on a thread that has none of the user's modes."""
    tensor = torch.empty(_SHAPE, device="cpu")
    storage = tensor.untyped_storage()
    _recorder.set_layout(
        _offset(tensor._cdata, 16, storage._cdata),
        _offset(tensor._cdata, 16, len(_SHAPE), *_SHAPE),
        _offset(storage._cdata, 8, storage.data_ptr()),
    )
    node: Any = torch.empty(1, device="cpu", requires_grad=True).clone().grad_fn
    node._set_sequence_nr(_SEQUENCE)
    # Called directly, as `backward()` would start autograd's threads, after which a fork cannot train.
    if not _recorder.measure_calls(_SEQUENCE, lambda: (node(tensor), torch.cat([tensor]))):
        raise LookupError("this torch lays out its record functions in another way")

    step = torch.optim.Optimizer.profile_hook_step(measure).__code__
    libraries = [*LIBRARY_PARTS, *(() if sys.argv[:1] == ["-c"] else ("<string>",))]
    _recorder.set_program(
        torch.nn.Module._wrapped_call_impl.__code__,
        step,
        step.co_varnames.index("self"),
        "\0".join(libraries).encode(errors="replace"),
    )
