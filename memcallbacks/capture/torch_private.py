"""Small questions that only torch's private calls answer, for all who ask them."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch

CUSTOM_OPS = "torch/_library/custom_ops.py"  # newer torch runs these without telling any callback


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def nodes_made() -> int:
    """How many autograd nodes this thread has made, which is the number of the next one."""
    return torch.autograd._get_sequence_nr()


def node_of(tensor: torch.Tensor) -> Any:
    with suppress(RuntimeError):  # a view whose base was changed in place may refuse
        return tensor.grad_fn
    return None


def custom_op_kernels() -> list[tuple[CodeType, str]]:
    """The function that `torch.library.custom_op` was put on, and the op's name."""
    definitions = getattr(torch._library.custom_ops, "OPDEFS", {}).items()
    return [(op._init_fn.__code__, name) for name, op in definitions if hasattr(op._init_fn, "__code__")]


def around_compiling(began: Callable[..., None], ended: Callable[..., None]) -> Callable[[], None] | None:
    """Have these called around each compilation. Returns what undoes that; None before dynamo loads."""
    handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
    if handler is None:
        return None
    handler.register_start_callback(began)
    handler.register_end_callback(ended)

    def undo() -> None:
        with suppress(ValueError):  # torch._dynamo.reset() clears the callbacks
            handler.remove_start_callback(began)
            handler.remove_end_callback(ended)

    return undo


@cache
def device_name(device: torch.device) -> str:
    """A device as "cpu" or "cuda:0". ROCm's allocator says `hip`, although its tensors say `cuda`."""
    kind = "cuda" if device.type == "hip" else device.type
    return "cpu" if kind == "cpu" else f"{kind}:{max(device.index or 0, 0)}"


@cache
def dtype_facts(dtype: torch.dtype) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


@cache
def exported(kind: Any, library: str, symbol: str) -> Any:
    """A C variable of a ctypes type that one of torch's libraries exports, or None if it is not there."""
    for path in (Path(torch.__file__).parent / "lib").glob(f"{library}.*"):
        with suppress(OSError, ValueError):
            return kind.in_dll(ctypes.CDLL(str(path)), symbol)
    return None


def c10_log_level() -> ctypes.c_int:
    level = exported(ctypes.c_int, "libc10", "FLAGS_caffe2_log_level")
    return ctypes.c_int() if level is None else level
