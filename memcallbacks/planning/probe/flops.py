"""Counts the FLOPs of a forward pass: those of its matrix products, convolutions and attention."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from memcallbacks.planning.probe.marks import Marker

_aten = torch.ops.aten
# Torch has no formula for the CPU's attention, which does the same work as the GPU's.
_TWINS = {_aten._scaled_dot_product_flash_attention_for_cpu: _aten._scaled_dot_product_flash_attention}


class FlopCounter(TorchDispatchMode):
    """Adds to a marker's count. Torch's own counter would put hooks, and so nodes, into the graph."""

    def __init__(self, marker: Marker) -> None:
        super().__init__()
        self._marker = marker

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        operator = func._overloadpacket
        if formula := flop_registry.get(_TWINS.get(operator, operator)):
            self._marker.flops += formula(*args, **kwargs, out_val=result)
        return result
