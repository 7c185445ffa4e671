"""Keeps the large weights of a model that is built on the CPU from taking real memory, or time.

Their values would not reach the simulated GPU in any case. A page that is never written takes no memory.
"""

from collections.abc import Callable
from typing import Any

from memcallbacks.capture.patch import intercept
from memcallbacks.units import MIB

_LARGEST_COPY = MIB  # as in src/values.c


def leave_weights_unwritten(torch: Any) -> None:
    def is_large(tensor: Any) -> bool:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
        return is_plain and tensor.is_cpu and tensor.dim() > 1 and tensor.nbytes > _LARGEST_COPY

    def around_fill(fill: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if is_large(tensor) else fill(tensor, *args, **kwargs)

    def around_apply(apply: Callable[..., Any], module: Any, convert: Any, *args: Any, **kwargs: Any) -> Any:
        def unwritten(tensor: Any) -> Any:
            if tensor.layout == torch.strided and is_large(tensor):
                like = convert(tensor.new_empty(0))
                if like.dtype != tensor.dtype:
                    tensor = torch.empty_like(tensor, dtype=like.dtype)
            return convert(tensor)

        is_inner = getattr(convert, "__code__", None) is unwritten.__code__
        return apply(module, convert if is_inner else unwritten, *args, **kwargs)

    for name in ("normal_", "uniform_"):
        intercept(torch.Tensor, name, around_fill)
    intercept(torch.nn.init, "_no_grad_trunc_normal_", around_fill)
    intercept(torch.nn.Module, "_apply", around_apply)
