"""The stored tables and their columns. docs/format.md says what each one means.

A reader fills in null for a column that a file lacks, so adding one needs no new format version.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from memcallbacks.events.decoder import Decoded, OpRow, StorageRow

FORMAT = "memcallbacks-run"
VERSION = 1

Row = dict[str, Any]

_TEXT = (
    "category",
    "device",
    "dtype",
    "label",
    "module",
    "op",
    "phase",
    "region",
    "source",
    "stage",
    "tensor",
)
_FLAGS = ("compiled", "peak_exact", "rss_peak_exact", "traced")


def _schema(columns: Iterable[str]) -> pa.Schema:
    def kind(column: str) -> pa.DataType:
        if column in _TEXT:
            return pa.string()
        if column in _FLAGS:
            return pa.bool_()
        if column == "tensor_shape":
            return pa.list_(pa.int64())
        return pa.float64() if column.endswith("_s") else pa.int64()

    return pa.schema([(column, kind(column)) for column in columns])


_STEPS = """
    step global_rank device stage fit epoch batch_idx global_step traced time_s duration_s
    start_bytes allocated_bytes active_bytes reserved_bytes peak_bytes peak_exact rss_bytes rss_peak_bytes
    rss_peak_exact gap_peak_bytes start_active_bytes start_reserved_bytes
    peak_active_bytes peak_reserved_bytes alloc_retries inactive_split_bytes rounding_bytes
    pinned_bytes outside_bytes device_used_bytes device_total_bytes
"""
_EPOCHS = """
    fit epoch stage global_rank device step_count duration_s
    start_bytes allocated_bytes delta_bytes peak_bytes peak_step peak_exact rss_bytes rss_peak_bytes
    start_rss_bytes active_bytes reserved_bytes start_active_bytes start_reserved_bytes
    peak_active_bytes peak_reserved_bytes heap_used_bytes heap_peak_bytes
    driver_peak_bytes device_used_peak_bytes
"""
_REGIONS = """
    step global_rank device region depth time_s duration_s
    start_bytes allocated_bytes delta_bytes peak_bytes peak_exact
"""
_OF_STEP = ("step", "epoch", "global_rank")

SCHEMAS = {
    "steps": _schema(_STEPS.split()),
    "epochs": _schema(_EPOCHS.split()),
    "regions": _schema(_REGIONS.split()),
    "ops": _schema(_OF_STEP + OpRow._fields),
    "storages": _schema(_OF_STEP + StorageRow._fields),
}
LOGS = ("steps", "epochs", "regions")  # these grow row by row
TRACES = ("ops", "storages")  # these have one file per traced step


def log_table(name: str, rows: Sequence[Row]) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(rows, pa.struct(SCHEMAS[name])))  # faster than from_pylist


def trace_tables(decoded: Decoded, step: Mapping[str, Any]) -> dict[str, pa.Table]:
    """The tables of one traced step; `step` gives its `step`, `epoch` and `global_rank`."""
    tables = {}
    all_rows: tuple[Sequence[tuple[Any, ...]], ...] = (decoded.ops, decoded.storages)
    for name, rows in zip(TRACES, all_rows, strict=True):
        schema = SCHEMAS[name]
        columns = [[step[key]] * len(rows) for key in _OF_STEP] + list(map(list, zip(*rows, strict=True)))
        tables[name] = pa.table(columns, schema=schema) if rows else schema.empty_table()
    return tables


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with just the schema's columns, in its types."""
    present = set(table.column_names)
    columns = [
        table[field.name] if field.name in present else pa.nulls(len(table), field.type) for field in schema
    ]
    return pa.table(columns, schema=schema)
