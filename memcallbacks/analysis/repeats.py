"""The tables of a step that was not traced, from those of the traced step that it repeats."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from memcallbacks.store.run_data import RunData

_RESERVED = ("start_reserved_bytes", "peak_reserved_bytes", "reserved_bytes")


def repeated(run: RunData, name: str, rank: int, step: int, twin: int) -> pa.Table:
    """The twin's "ops" or "storages", with this step's numbers and levels. What may differ is null."""
    table = run.trace(name, rank, twin)
    rows = run.log("steps", rank, ["step", "epoch", "device", "start_bytes", *_RESERVED])
    own, twins = (
        {r["device"]: r for r in rows.filter(pc.field("step") == n).to_pylist()} for n in (step, twin)
    )
    devices = [device for device in own if device in twins]
    position = pc.index_in(table["device"], pa.array(devices, pa.string()))

    def by_device(values: list[Any]) -> pa.Array:
        return pa.array(values, pa.int64()).take(position)

    changed = {column: by_device([own[device][column] for device in devices]) for column in ("step", "epoch")}
    if name == "ops":
        rise = by_device([(own[d]["start_bytes"] or 0) - (twins[d]["start_bytes"] or 0) for d in devices])
        changed |= {column: pc.add(table[column], rise) for column in ("peak_bytes", "allocated_bytes")}
        # The CPU has no cache. Of an accelerator's, only a level that never moved is known for each op.
        on_cpu, level = pc.equal(table["device"], "cpu"), changed["allocated_bytes"]
        reserved = [{own[device][column] for column in _RESERVED} for device in devices]
        unmoved = by_device([levels.pop() if len(levels) == 1 else None for levels in reserved])
        changed["active_bytes"] = pc.if_else(on_cpu, level, pa.scalar(None, pa.int64()))
        changed["reserved_bytes"] = pc.if_else(on_cpu, level, unmoved)
        changed |= dict.fromkeys(("start_s", "duration_s"), pa.nulls(len(table), pa.float64()))
    return pa.table(
        [changed.get(column, table[column]) for column in table.column_names], schema=table.schema
    )
