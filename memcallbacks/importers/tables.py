"""From a file's plain events to the tables of a run."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field, replace
from heapq import nlargest
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from memcallbacks.events.decoder import Decoded, Extent, decode
from memcallbacks.events.model import Category, TensorInfo, Trace
from memcallbacks.events.workspaces import Workspaces
from memcallbacks.importers.files import whole
from memcallbacks.store.folders import Address, new_manifest
from memcallbacks.store.notes import LiveStorage, Message, Oom
from memcallbacks.store.run_data import MemoryData
from memcallbacks.store.schema import RegionRow, StepRow, log_table, set_peak_site, trace_tables
from memcallbacks.units import counted, format_bytes

# Ranges that torch opens itself, as opposed to the user's `record_function`.
_TORCHS_OWN = (
    *("ProfilerStep", "Optimizer.", "nccl:", "gloo:", "enumerate(DataLoader)", "DistributedDataParallel"),
    *("FSDP", "FullyShardedDataParallel", "[pl]", "Torch-Compiled", "TorchDynamo", "## Call"),
)
_LASTING = ("gradient", "optimizer")
_LARGEST = 20  # of the tensors that were alive when memory ran out
_time = attrgetter("time")


class Annotation(NamedTuple):
    """A `record_function` range."""

    start: int
    end: int
    name: str


class Failure(NamedTuple):
    """An allocation that failed, after so many of its device's events in the step."""

    error: Oom
    moment: int


@dataclass
class ImportedStep:
    """One step of a file, with its allocations and failures in time order, and more columns for its rows."""

    trace: Trace
    start: int
    end: int
    annotations: list[Annotation] = field(default_factory=list)
    columns: StepRow = field(default_factory=StepRow)
    device_columns: dict[str, StepRow] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)


@dataclass
class Imported:
    """All that a file holds. Times are Unix nanoseconds once `origin` is added, if it has a clock."""

    facts: dict[str, Any]
    steps: list[ImportedStep]
    messages: dict[str, str]
    origin: int | None
    rank: int = 0


def out_of_memory_message(failed: list[Any]) -> str:
    sizes = [whole(size, "a size", 0, 2**64) for size in failed]
    return (
        f"the recording holds {counted(len(sizes), 'failed allocation')}; the last asked for "
        f"{format_bytes(sizes[-1])}. The program may have caught the error and gone on."
    )


def assemble(imported: Imported, path: Address) -> MemoryData:
    run = MemoryData(new_manifest(**imported.facts), path, imported.rank)
    run.facts = [Message(topic=topic, message=message) for topic, message in imported.messages.items()]
    steps: list[StepRow] = []
    regions: list[RegionRow] = []
    workspaces, lasting = Workspaces(), _Lasting()
    for number, step in enumerate(imported.steps):
        workspaces.mark(step.trace)
        lasting.mark(step.trace)
        decoded = decode(step.trace)
        lasting.follow(step.trace, decoded)
        identity = StepRow(step=number, global_rank=imported.rank, fit=0, epoch=0, batch_idx=number)
        run.traces[number] = trace_tables(decoded, identity)
        trains = any(op.phase in ("backward", "optimizer") for op in decoded.ops)
        identity["stage"], identity["traced"] = "train" if trains else "predict", True
        if imported.origin is not None:
            identity["time_s"], identity["duration_s"] = _times(step.start, step.end, imported.origin)
        for device, extent in decoded.extents.items():
            row = identity | StepRow(device=device, peak_exact=True) | _levels(extent)
            set_peak_site(row, decoded.peak_site(device))
            steps.append(row := row | step.columns | step.device_columns.get(device, {}))
            regions += _regions(step, row, imported.origin)
        if step.failures:
            last = _with_contents(step.failures[-1], decoded)
            run.facts.append(replace(last, fit=0, step=number, next_step=number + 1))
    run.logs = {"steps": log_table("steps", steps), "regions": log_table("regions", regions)}
    return run


def _with_contents(failure: Failure, decoded: Decoded) -> Oom:
    """The error, with what was alive then."""
    error, moment = failure
    alive = [
        # The backward pass that would have shown what the graph had saved never came.
        row._replace(category="activation") if (row.category, row.phase) == ("temporary", "forward") else row
        for row in decoded.storages
        if row.device == error.device and row.born_moment <= moment < (row.freed_moment or moment + 1)
    ]
    sizes: Counter[Category] = Counter()
    for row in alive:
        sizes[row.category] += row.size_bytes
    sizes["other"] += max((error.allocated_bytes or 0) - sizes.total(), 0)
    largest = [row._asdict() for row in nlargest(_LARGEST, alive, key=attrgetter("size_bytes"))]
    return replace(error, breakdown=dict(sizes), tensors=msgspec.convert(largest, list[LiveStorage]))


def _times(start: int, end: int, origin: int) -> tuple[float, float]:
    return (origin + start) / 1e9, (end - start) / 1e9


def _levels(extent: Extent) -> StepRow:
    return {
        "start_bytes": extent.start.allocated,
        "start_active_bytes": extent.start.active,
        "start_reserved_bytes": extent.start.reserved,
        "allocated_bytes": extent.end.allocated,
        "active_bytes": extent.end.active,
        "reserved_bytes": extent.end.reserved,
        "peak_bytes": extent.peak.allocated,
        "peak_active_bytes": extent.peak.active,
        "peak_reserved_bytes": extent.peak.reserved,
    }


def _regions(step: ImportedStep, of_step: StepRow, origin: int | None) -> list[RegionRow]:
    device = of_step["device"]
    events = [event for event in step.trace.allocations if event.device == device]
    levels = [step.trace.start[device].allocated or 0, *(event.levels.allocated or 0 for event in events)]
    place = RegionRow(step=of_step["step"], global_rank=of_step["global_rank"], device=device)
    rows: list[RegionRow] = []
    ends: list[int] = []
    for start, end, name in sorted(step.annotations, key=lambda each: (each.start, -each.end)):
        if name.startswith(_TORCHS_OWN):
            continue
        while ends and ends[-1] <= start:
            ends.pop()
        first, last = bisect_left(events, start, key=_time), bisect_right(events, end, key=_time)
        row = place | RegionRow(region=name, depth=len(ends), peak_exact=of_step["peak_exact"])
        row["start_bytes"], row["allocated_bytes"] = levels[first], levels[last]
        row["delta_bytes"], row["peak_bytes"] = levels[last] - levels[first], max(levels[first : last + 1])
        if origin is not None:
            row["time_s"], row["duration_s"] = _times(start, end, origin)
        rows.append(row)
        ends.append(end)
    return rows


class _Lasting:
    """Carries gradients and optimizer state from step to step by address, as a file names no tensor."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[str, int], TensorInfo] = {}

    def mark(self, trace: Trace) -> None:
        before = trace.allocations[0].time - 1 if trace.allocations else 0
        trace.tensors += [seen._replace(time=before) for seen in self._blocks.values()]

    def follow(self, trace: Trace, decoded: Decoded) -> None:
        for event in trace.allocations:
            self._blocks.pop((event.device, event.address), None)
        for place, row in decoded.survivors.items():
            if row.category in _LASTING:
                info = TensorInfo(0, *place, row.size_bytes, row.tensor_shape, row.dtype, row.category)
                self._blocks[place] = info._replace(module=row.module)
