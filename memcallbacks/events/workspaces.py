"""Tells cuBLAS workspaces from tensors. A thread's first matrix product makes one, which seems a leak."""

from collections import defaultdict
from operator import attrgetter

from memcallbacks.events.model import Allocation, Kind, Span, TensorInfo, Trace
from memcallbacks.units import KIB, MIB

NAME = "cuBLAS workspace"
DEFAULT_SIZE = 8 * MIB + 128 * KIB  # no likely tensor has this size

# cuBLASLt's, and that of Hopper, Blackwell, ROCm and deterministic mode. Many tensors have these sizes too.
_OTHER_SIZES = (MIB, 32 * MIB, 76 * MIB, 128 * MIB)
_PRODUCTS = frozenset(
    f"aten::{name}" for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "_scaled_mm")
)


class Workspaces:
    """Remembers the workspaces that it saw born, since a later step shows no sign of them."""

    def __init__(self) -> None:
        self.sizes: dict[tuple[str, int], int] = {}  # by device and address

    def mark(self, trace: Trace) -> None:
        """Add to the trace's tensors each workspace that is alive at its end."""
        survivors: dict[tuple[str, int], Allocation] = {}
        events = sorted((e for e in trace.allocations if e.device != "cpu"), key=attrgetter("time"))
        for event in events:
            self.sizes.pop(place := (event.device, event.address), None)
            survivors.pop(place, None)
            if event.size > 0:
                survivors[place] = event
        in_use = {
            place
            for seen in trace.tensors
            if seen.shape is not None
            and ((place := (seen.device, seen.address)) not in survivors or seen.time > survivors[place].time)
        }
        products = _first_products(trace.spans, events)
        for place, event in survivors.items():
            # A product makes its result first.
            is_extra = any(first < event.time <= end for first, end in products[event.thread])
            if event.size == DEFAULT_SIZE or (event.size in _OTHER_SIZES and is_extra):
                self.sizes[place] = event.size
        self.sizes = {place: size for place, size in self.sizes.items() if place not in in_use}
        end = max((event.time for event in trace.allocations), default=0) + 1
        for (device, address), size in self.sizes.items():
            trace.tensors.append(TensorInfo(end, device, address, size, category="workspace", name=NAME))


def _first_products(spans: list[Span], events: list[Allocation]) -> dict[int, list[tuple[int, int]]]:
    """By thread, its first product on each device: when that first allocates, and when it ends."""
    products = sorted(span for span in spans if span.kind is Kind.OP and span.name in _PRODUCTS)[::-1]
    current: dict[int, Span] = {}
    seen: set[tuple[int, str]] = set()
    found: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for event in events:
        while products and products[-1].start <= event.time:
            span = products.pop()
            if span.thread not in current or span.end > current[span.thread].end:
                current[span.thread] = span
        product = current.get(event.thread)
        if product and event.time <= product.end and (event.thread, event.device) not in seen:
            seen.add((event.thread, event.device))
            found[event.thread].append((event.time, product.end))
    return found
