"""Stores and prints what is known when memory runs out, while the failed step's tensors are still there."""

import sys
from collections import Counter
from contextlib import suppress

import torch

from memcallbacks.capture.tensors.scan import all_tensors, sight
from memcallbacks.capture.torch_private import node_of, nodes_made
from memcallbacks.diagnosis.oom import TENSOR_COLUMNS, explain
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.schema import Row
from memcallbacks.watchers.base import Fit, Watcher
from memcallbacks.watchers.host import host_capacity, host_room
from memcallbacks.watchers.oom.exception import Site, shortage_in, site_of

SNAPSHOT = "oom_snapshot.pickle"

_LARGEST = 20
_PRINTED = 2  # a search for the largest batch runs out again and again
_SCANNED = 16  # later errors are noted without their tensors, which take a scan of the heap


class OutOfMemoryWatcher(Watcher):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._rows: list[Row] = []
        self._errors = self._nodes_at = 0
        self._built_graph = False
        self._unprinted: Row | None = None

    def step_began(self, step: Row) -> None:
        self._nodes_at = nodes_made()

    def step_ended(self, rows: list[Row], decoded: Decoded | None) -> None:
        if rows:
            self._rows, self._unprinted = rows, None
            self._built_graph = nodes_made() > self._nodes_at

    def failed(self, error: BaseException, step: Row | None) -> None:
        if (found := shortage_in(error)) is None:
            return
        self._errors += 1
        shortage, stated = found
        site = site_of(shortage, self._fit.subjects.names().modules)
        # A message may give only the kind of device.
        row = next((row for row in self._rows if row["device"].startswith(stated["device"])), {})
        device = stated["device"] = str(row.get("device", stated["device"]))
        facts = {
            "fit": self._fit.number,
            "step": step and step["step"],
            "stage": step and step["stage"],
            "next_step": self._next_step(),
            "builds_graph": bool(step) and self._built_graph,
            "phase": site.phase,
            "module": site.module,
            "source": site.source,
            **self._levels(device, row),
            **stated,
        }
        with suppress(MemoryError):  # the host may have no room for these details
            if not (step and step["traced"] and self._add_from_trace(facts)) and self._errors <= _SCANNED:
                self._add_from_heap(facts, site)
        self.used_memory = True
        if device.startswith("cuda") and self._errors <= _SCANNED:
            facts["snapshot"] = self._save_snapshot()
        self._fit.writer.note("oom", **facts)
        self._unprinted = facts
        if self._errors <= _PRINTED:
            self._print()

    def close(self) -> None:
        self._print()

    def _print(self) -> None:
        facts, self._unprinted = self._unprinted, None
        if facts:
            rank = self._fit.rank
            print(
                f"memcallbacks:\n{explain(facts, rank, self._fit.location.records().notes(rank))}",
                file=sys.stderr,
            )

    def _next_step(self) -> int:
        return self._rows[0]["step"] + 1 if self._rows else self._fit.location.next_step

    def _levels(self, device: str, row: Row) -> Row:
        levels = {name: row.get(name) for name in ("allocated_bytes", "reserved_bytes")}
        levels["rss_bytes"] = self._rows[0]["rss_bytes"] if self._rows else None
        if device == "cpu":
            return levels | {"capacity_bytes": host_capacity(), "free_bytes": host_room()}
        return levels | {"capacity_bytes": row.get("device_total_bytes")}

    def _add_from_trace(self, facts: Row) -> bool:
        """The step ended where it failed, so its last op is the one that asked. False if it has no op."""
        records = self._fit.location.records()
        ops, storages = (
            [
                row
                for row in records.trace(name, self._fit.rank, facts["step"]).to_pylist()
                if row["device"] == facts["device"]
            ]
            for name in ("ops", "storages")
        )
        last = next((op for op in reversed(ops) if not op["op"].startswith("(")), None)
        if last is None:
            return False
        # Python's MemoryError comes from no op at all.
        if facts["error"].startswith(("RuntimeError", "OutOfMemoryError")):
            facts["op"] = last["op"]
            if facts["phase"] in (
                "other",
                "backward",
            ):  # the traceback ends at `backward()`, or names no module
                facts |= {
                    name: last[name] for name in ("phase", "module", "source") if last[name] is not None
                }
        moment = last["peak_moment"]
        alive = [
            row for row in storages if row["born_moment"] <= moment < (row["freed_moment"] or moment + 1)
        ]
        for row in alive:
            if row["category"] == "temporary" and row["phase"] == "forward":
                row["category"] = "activation"  # no backward pass came to show it
        _add_storages(facts, alive, last["peak_bytes"], "other")
        return True

    def _add_from_heap(self, facts: Row, site: Site) -> None:
        storages: dict[int, Row] = {}
        with torch._C.DisableTorchFunction():
            unnamed = [
                seen
                for tensor in all_tensors()
                for seen in sight(0, tensor, "other" if node_of(tensor) is None else "activation")
            ]
        for seen in (*self._fit.subjects.sightings(), *unnamed):
            if seen.device.startswith(facts["device"]) and seen.address not in storages:
                name = seen.name or site.variables.get((seen.device, seen.address))
                values = (seen.size, seen.category, name, seen.shape, seen.dtype, seen.module, None, None)
                storages[seen.address] = dict(zip(TENSOR_COLUMNS, values, strict=True))
        # Python cannot see what autograd has saved, so where a graph was built the rest is taken for that.
        rest = "activation" if facts["builds_graph"] else "other"
        _add_storages(facts, list(storages.values()), facts["allocated_bytes"] or 0, rest)

    def _save_snapshot(self) -> str | None:
        """In torch's own format, since that is what its viewer reads."""
        with suppress(RuntimeError, AssertionError, OSError):  # cudaMallocAsync has none
            if torch.cuda.is_initialized():
                torch.cuda.memory._dump_snapshot(str(self._fit.writer.path / SNAPSHOT))
                return SNAPSHOT
        return None


def _add_storages(facts: Row, storages: list[Row], level: int, rest: str) -> None:
    sizes: Counter[str] = Counter()
    for row in storages:
        sizes[row["category"]] += row["size_bytes"]
    sizes[rest] += max(level - sizes.total(), 0)
    largest = sorted(storages, key=lambda row: -row["size_bytes"])[:_LARGEST]
    facts |= {
        "breakdown": dict(sizes),
        "tensors": [{name: row[name] for name in TENSOR_COLUMNS} for row in largest],
    }
