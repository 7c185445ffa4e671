"""Puts the holders of storages into a step's trace."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from memcallbacks.events.decoder import Decoded, StorageRow
from memcallbacks.events.model import TensorInfo, Trace
from memcallbacks.watchers.heap.holders import Holder
from memcallbacks.watchers.heap.search import Place

# The last is how outputs of different lengths are padded to join them.
_JOINING = ("aten::cat", "aten::concat", "aten::concatenate", "aten::vstack", "aten::new_full")


class Held(NamedTuple):
    """A storage and its holder."""

    info: TensorInfo
    holder: Holder


class _Shape(tuple[int, ...]):
    """A shape that knows its holder. An older block's row has no address, but it has this very object."""

    holder: Holder


def add_older(trace: Trace, before: Mapping[Place, Held], after: Mapping[Place, Held]) -> list[Held]:
    """Tell the trace of the storages that were there as its step began. Returns those that its ops read.

    `before` has those that were known then, and `after` those that were known at its end.
    """
    changed = {(event.device, event.address) for event in trace.allocations}
    older = {**before, **{place: held for place, held in after.items() if place not in changed}}
    first_read: dict[Place, int] = {}
    for seen in trace.tensors:
        if (place := (seen.device, seen.address)) in older and not seen.category and seen.stream is None:
            first_read[place] = min(seen.time, first_read.get(place, seen.time))
    for event in trace.allocations:  # what comes to a freed block's address is another block
        if event.time < first_read.get((event.device, event.address), 0):
            del first_read[event.device, event.address]
    for info, holder in older.values():
        shape = _Shape(info.shape or ())
        shape.holder = holder
        trace.tensors.append(info._replace(shape=shape))
    return [older[place] for place in first_read]


class RowNames:
    """Gives the rows of decoded steps their holders."""

    def __init__(self) -> None:
        self._freed: dict[Hashable, list[Holder | None]] = {}
        self._inputs: set[tuple[str, str]] = set()  # the stage and holder of each that has been seen

    def add(
        self, decoded: Decoded, stage: str, after: Mapping[Place, Held]
    ) -> list[tuple[StorageRow, Holder]]:
        """Returns the rows of those that are older than the step."""
        rows = decoded.storages
        born = {id(row): after[at].holder for at, row in decoded.survivors.items() if at in after}
        holders = [getattr(row.tensor_shape, "holder", None) or born.get(id(row)) for row in rows]
        # What one step leaves to the next is mostly freed before any search has seen it. Where an earlier
        # step freed as many blocks at the same place, they have the same holders.
        for site, indices in _older_frees(decoded):
            if any(named := [holders[index] for index in indices]):
                self._freed[stage, site] = named
            for index, holder in zip(indices, self._freed.get((stage, site), ()), strict=False):
                holders[index] = holder
        joined = {holder.name for row in rows if row.op in _JOINING and (holder := born.get(id(row)))}
        # A step that was not planned has not seen what its ops read.
        has_inputs = any(row.category == "input" for row in rows)
        older = []
        for index, (row, holder) in enumerate(zip(rows, holders, strict=True)):
            if holder and row.tensor is None:
                shape = None if row.tensor_shape is None else tuple(row.tensor_shape)
                # Outputs that are being gathered are read like an input, as each batch's are joined to them.
                is_gathered = row.category == "input" and row.freed_moment and holder.name in joined
                category = "other" if is_gathered else row.category
                if category == "input":
                    self._inputs.add((stage, holder.name))
                elif category == "other" and not has_inputs and (stage, holder.name) in self._inputs:
                    category = "input"
                rows[index] = row._replace(holder=holder.name, tensor_shape=shape, category=category)
                older += [(rows[index], holder)] if row.born_op is None else []
        return older


def _older_frees(decoded: Decoded) -> Iterator[tuple[Hashable, list[int]]]:
    """Each place at which older blocks with no name are freed, and their rows in that order."""
    by_op: dict[int, list[tuple[int | None, int]]] = defaultdict(list)
    for index, row in enumerate(decoded.storages):
        if row.born_op is None and row.freed_op is not None and row.category == "other":
            by_op[row.freed_op].append((row.freed_moment, index))
    for op in decoded.ops:
        if frees := by_op.pop(op.op_index, None):
            yield (op.label, op.source, len(frees)), [index for _, index in sorted(frees)]
