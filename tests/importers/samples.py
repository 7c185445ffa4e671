"""Small files in torch's two formats, written by hand so that their figures follow from arithmetic."""

import json
import pickle
from pathlib import Path

import pyarrow as pa

import memcallbacks
from tests.support import MIB

MAIN, AUTOGRAD = 11, 12
RESERVED = 40 * MIB


def span(name, start, duration, thread=MAIN, category="cpu_op", **arguments):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "tid": thread,
        "ts": start,
        "dur": duration,
        "args": arguments,
    }


def memory(time, address, size, total, thread=MAIN):
    arguments = {"Device Type": 1, "Device Id": 1, "Addr": address, "Bytes": size * MIB}
    arguments |= {"Total Allocated": total * MIB, "Total Reserved": RESERVED}
    return {
        "ph": "i",
        "cat": "cpu_instant_event",
        "name": "[memory]",
        "tid": thread,
        "ts": time,
        "args": arguments,
    }


def trace():
    """One step from 10 MiB: a 4 MiB activation, a 2 MiB gradient, and a 3 MiB temporary of the optimizer."""
    number = {"Sequence number": 5}
    events = [
        span("autograd::engine::evaluate_function: MmBackward0", 130, 20, AUTOGRAD, **number),
        span("aten::mm", 132, 5, AUTOGRAD),
        memory(133.5, 2048, 2, 16, AUTOGRAD),
        memory(145, 1024, -4, 12, AUTOGRAD),
        span("ProfilerStep#7", 100, 100, category="user_annotation"),
        span("Optimizer.step#SGD.step", 102, 90, category="user_annotation"),
        span("my::région [{", 105, 15, category="user_annotation"),
        span("aten::linear", 110, 8, **number),
        span("aten::addmm", 111, 6, **number),
        memory(112, 1024, 4, 14),
        span("aten::sqrt", 160, 5),
        memory(161, 4096, 3, 15),
        memory(170, 4096, -3, 12),
        span("kernel", 115, 500, 7, category="kernel"),
    ]
    return {"schemaVersion": 1, "profile_memory": 1, "distributedInfo": {"rank": 3}, "traceEvents": events}


def frames(op, line):
    return [
        {"filename": "??", "line": 0, "name": "at::_ops::empty_memory_format::call(c10::ArrayRef<long>)"},
        {"filename": "??", "line": 0, "name": f"at::_ops::{op}::call(at::Tensor const&)"},
        {"filename": "/venv/site-packages/torch/nn/modules/module.py", "line": 1, "name": "_call_impl"},
        {"filename": "/home/train.py", "line": line, "name": "main"},
    ]


def snapshot():
    """1,000 bytes older than the history, a segment that comes and goes, and a free that has to wait."""
    history = [
        ("segment_alloc", 9000, 2 * MIB, 7, []),
        ("alloc", 9000, 5000, 7, frames("sum_dim_IntList", 10)),
        ("free_requested", 9000, 5000, 7, []),
        ("alloc", 2048, 300, 0, frames("add__Tensor", 11)),
        ("free_completed", 9000, 5000, 7, []),
        ("segment_free", 9000, 2 * MIB, 7, []),
        ("alloc", 2560, 200, 0, frames("cat", 12)),
    ]
    entries = [
        dict(zip(("action", "addr", "size", "stream", "frames"), entry, strict=True), time_us=10**15 + 50 * n)
        for n, entry in enumerate(history)
    ]
    blocks = [
        {"size": 1024, "requested_size": 1000, "state": "active_allocated", "frames": frames("ones", 3)},
        {"size": 512, "requested_size": 300, "state": "active_allocated", "frames": entries[3]["frames"]},
        {"size": 512, "requested_size": 200, "state": "active_allocated", "frames": entries[6]["frames"]},
        {"size": 2 * MIB - 2048, "requested_size": 0, "state": "inactive", "frames": []},
    ]
    segment = {"device": 1, "address": 1024, "total_size": 2 * MIB, "stream": 0, "segment_pool_id": (0, 0)}
    return {"segments": [{**segment, "blocks": blocks}], "device_traces": [[], entries]}


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def load(data, name="sample"):
    Path(name).write_bytes(data)
    return memcallbacks.load(name)


def load_trace(document):
    return load(json.dumps(document).encode(), "trace.json")


def load_snapshot(document, protocol=4):
    return load(pickle.dumps(document, protocol), "snapshot.pickle")
