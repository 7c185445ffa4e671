"""Runs made up from plain events, so that every size in them is known by arithmetic.

Each step starts and ends at its `base`. With a `scale` of 1 it goes, in MiB above that:

    aten::linear   keeps 4, with a workspace of 3     to 4, through 7
    aten::relu     keeps 2                            to 6
    aten::mm       keeps 6, with a workspace of 1     to 12, through 13, the peak
    (free)         frees all three                    to 0
    aten::add_     nothing
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memcallbacks.events.decoder import decode
from memcallbacks.events.model import Allocation, Kind, Levels, Span, TensorInfo, Trace
from memcallbacks.store.folders import MANIFEST, new_manifest
from memcallbacks.store.schema import SCHEMAS, conform, trace_tables
from tests.support import MIB

BASE, RISE, CACHE = 10 * MIB, 13 * MIB, 64 * MIB
LEVELS_AFTER_OPS = [14, 16, 22, 10, 10]
ODD_NAMES = ["<script>alert(1)</script>", "[bold]x[/]", r"$\frac{x$", "=cmd()", "<b>é層</b>\x1b[2J"]


def step_events(bases, scale=1, module="encoder", repeats=1):
    trace = Trace({device: _levels(device, base) for device, base in bases.items()})
    ms, spans = 1_000_000, []
    for start in range(0, 100 * repeats, 100):
        spans += [
            (start + 0, start + 40, Kind.MODULE, "", -1),
            (start + 1, start + 39, Kind.MODULE, module, -1),
            (start + 2, start + 38, Kind.SOURCE, f"/project/{module.replace('/', '')}.py:7", -1),
            (start + 3, start + 20, Kind.OP, "aten::linear", start),
            (start + 21, start + 30, Kind.OP, "aten::relu", start + 1),
            (start + 50, start + 80, Kind.NODE, "AddmmBackward0", start),
            (start + 51, start + 60, Kind.OP, "aten::mm", -1),
            (start + 85, start + 95, Kind.PHASE, "optimizer", -1),
            (start + 86, start + 90, Kind.OP, "aten::add_", -1),
        ]
    trace.spans = [Span(start * ms, end * ms, 1, *rest) for start, end, *rest in spans]
    changes = [(4, 1, 4), (5, 2, 3), (6, 2, -3), (22, 3, 2), (52, 4, 6), (53, 5, 1), (54, 5, -1)]
    changes += [(70, 1, -4), (71, 3, -2), (72, 4, -6)]
    for device, level in bases.items():
        trace.tensors.append(
            TensorInfo(0, device, 99, BASE, (BASE // 4,), "float32", "parameter", "w", module)
        )
        for start in range(0, 100 * repeats, 100):
            for time, address, size in changes:
                size *= scale * MIB
                level += size
                event = Allocation((start + time) * ms, 1, device, address, size, _levels(device, level))
                trace.allocations.append(event)
    return trace


def _levels(device, allocated):
    return Levels(allocated, allocated, allocated if device == "cpu" else allocated + CACHE)


def write_run(
    folder="run",
    *,
    steps=12,
    per_epoch=4,
    traced=(0, 5),
    scales=None,
    ranks=1,
    world_size=None,
    devices=("cpu",),
    leak=0,
    exact=True,
    notes=(),
    status="finished",
    **events,
):
    """Each further rank and device starts 1 MiB higher. `scales` maps steps to their scale; step 5 has 2."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / MANIFEST).write_text(json.dumps(new_manifest(world_size=world_size or ranks)))
    step, scale = np.arange(steps), np.ones(steps, dtype=np.int64)
    for number, factor in ({5: 2} if scales is None else scales).items():
        scale[number : number + 1] = factor
    for rank in range(ranks):
        home = folder / f"rank{rank}"
        bases = {device: BASE + (rank + n) * MIB + leak * step for n, device in enumerate(devices)}
        rows = [_steps(rank, device, base, scale, per_epoch, traced, exact) for device, base in bases.items()]
        _write(home, "steps", 0, pa.concat_tables(rows).sort_by("step"))
        for number in traced:
            at = {device: int(base[number]) for device, base in bases.items()}
            decoded = decode(step_events(at, int(scale[number]), **events))
            keys = {"step": number, "epoch": number // per_epoch, "global_rank": rank}
            for name, table in trace_tables(decoded, keys).items():
                _write(home, name, number, table)
        region = {
            "step": 0,
            "global_rank": rank,
            "device": devices[0],
            "region": events.get("module", "loss"),
        }
        region |= {"depth": 0, "time_s": 1000.01, "duration_s": 0.02, "peak_bytes": BASE, "delta_bytes": -MIB}
        _write(home, "regions", 0, pa.Table.from_pylist([region]))
        lines = [*notes, {"kind": "closed", "status": status if rank == ranks - 1 else "finished"}]
        (home / "notes.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def _steps(rank, device, base, scale, per_epoch, traced, exact):
    step = np.arange(len(base))
    same = {"global_rank": rank, "device": device, "stage": "train", "fit": 0, "peak_exact": exact}
    same |= {"duration_s": 0.1, "rss_bytes": 500 * MIB, "rss_peak_bytes": 600 * MIB}
    columns = {name: pa.repeat(value, len(step)) for name, value in same.items()}
    columns |= {
        "step": step,
        "epoch": step // per_epoch,
        "traced": np.isin(step, traced),
        "time_s": 1000.0 + step,
    }
    columns |= {"start_bytes": base, "allocated_bytes": base, "peak_bytes": base + RISE * scale}
    return pa.table(columns | {"reserved_bytes": _levels(device, base).reserved})


def _write(home, name, number, table):
    (home / name).mkdir(parents=True, exist_ok=True)
    pq.write_table(conform(table, SCHEMAS[name]), home / name / f"{number:09d}.parquet")
