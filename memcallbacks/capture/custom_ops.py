"""Recognizes calls of a `torch.library.custom_op`, which newer torch runs without telling the profiler."""

from typing import Any

import torch

_FILE = "torch/_library/custom_ops.py"


def custom_op_span(event: Any, site: Any) -> tuple[str, int] | None:
    """The op's name and autograd's sequence number, if this Python call is a custom op's."""
    if site.function_name != "__call__" or not site.file_name.replace("\\", "/").endswith(_FILE):
        return None
    names = _names_by_kernel()
    name, sequence = None, -1
    events = event.children
    for inner in events:  # the list grows as we go
        fields = inner.extra_fields
        if hasattr(fields, "callsite"):
            name = name or names.get((fields.callsite.function_name, fields.callsite.line_number))
        elif hasattr(fields, "sequence_number"):
            name = name or (fields.name if fields.name in names.values() else None)
            sequence = fields.sequence_number if sequence < 0 else sequence
        events += inner.children
    return name or "custom::op", sequence


def _names_by_kernel() -> dict[tuple[str, int], str]:
    definitions = getattr(torch._library.custom_ops, "OPDEFS", {})
    codes = {name: getattr(op._init_fn, "__code__", None) for name, op in definitions.items()}
    return {(code.co_name, code.co_firstlineno): name for name, code in codes.items() if code}
