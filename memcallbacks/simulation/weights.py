"""Keeps the large weights of a model that is built on the CPU from taking real memory, or time.

Their values would not reach the simulated GPU in any case. A page that is never written takes no memory.
"""

from collections.abc import Callable
from typing import Any

from memcallbacks.capture.patch import intercept
from memcallbacks.units import MIB

_LARGEST_COPY = MIB  # as in src/values.c


def leave_weights_unwritten(torch: Any) -> None:
    kinds = (torch.float32, torch.float16, torch.bfloat16)  # data mostly come as integers or doubles

    def is_weight(tensor: Any) -> bool:
        if torch.compiler.is_compiling() or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return False
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype in kinds
        return is_plain and tensor.dim() > 1 and tensor.nbytes > _LARGEST_COPY

    def around_fill(fill: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return tensor if is_weight(tensor) else fill(tensor, *args, **kwargs)

    def around_cast(cast: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_weight(tensor) and not (tensor.requires_grad and torch.is_grad_enabled()):
            kind = cast(tensor.new_empty([0] * tensor.dim()), *args, **kwargs).dtype
            if kind in kinds and kind != tensor.dtype:
                tensor = torch.empty_like(tensor, dtype=kind)
        return cast(tensor, *args, **kwargs)

    for name in ("normal_", "uniform_"):
        intercept(torch.Tensor, name, around_fill)
    intercept(torch.nn.init, "_no_grad_trunc_normal_", around_fill)
    for name in ("to", "float", "half", "bfloat16"):
        intercept(torch.Tensor, name, around_cast)
