"""Stores and prints what is known when memory runs out, while the failed step's tensors are still there."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import torch

from memcallbacks.analysis.selection import highest, traced_among
from memcallbacks.analysis.traced_step import alive_at
from memcallbacks.capture.tensors.live_table import live_storages, storage_table
from memcallbacks.capture.torch_private import nodes_made
from memcallbacks.diagnosis.oom import explain
from memcallbacks.events.decoder import Decoded
from memcallbacks.events.model import Category
from memcallbacks.reports.formatting import plain_rows
from memcallbacks.store.notes import LiveStorage, Oom
from memcallbacks.store.run_data import to_frame
from memcallbacks.store.schema import StepRow, log_table
from memcallbacks.watchers.base import Fit, Watcher
from memcallbacks.watchers.host import host_capacity, host_room
from memcallbacks.watchers.oom.exception import Site, find_oom, site_of

SNAPSHOT = "oom_snapshot.pickle"

_LARGEST = 20
_PRINTED = 2  # a search for the largest batch runs out again and again
_SCANNED = 16  # later errors are noted without their tensors, which take a scan of the heap


class OutOfMemoryWatcher(Watcher):
    """Notes each out-of-memory error, and prints the first few and the last."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._rows: list[StepRow] = []
        self._errors = self._nodes_at = 0
        self._built_graph = False
        self._unprinted: Oom | None = None

    def step_began(self, step: StepRow) -> None:
        self._nodes_at = nodes_made()

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        if rows:
            self._rows, self._unprinted = rows, None
            self._built_graph = nodes_made() > self._nodes_at

    def failed(self, error: BaseException, step: StepRow | None) -> None:
        if (found := find_oom(error)) is None:
            return
        self._errors += 1
        oom_error, note = found
        site = site_of(oom_error, self._fit.tracked.names().modules)
        note = replace(self._with_levels(note), phase=site.phase, module=site.module, source=site.source)
        if step:
            note = replace(note, step=step["step"], stage=step["stage"], builds_graph=self._built_graph)
        is_early = self._errors <= _SCANNED
        with suppress(MemoryError):  # the host may have no room for these details
            from_trace = self._with_trace(note) if step and step["traced"] else None
            note = from_trace or (self._with_heap(note, site) if is_early else note)
        self.used_memory = True
        if str(note.device).startswith("cuda") and is_early:
            note = replace(note, snapshot=self._save_snapshot())
        self._fit.writer.note(note)
        self._unprinted = note
        if self._errors <= _PRINTED:
            self._print()

    def close(self) -> None:
        self._print()

    def _print(self) -> None:
        note, self._unprinted = self._unprinted, None
        if note:
            notes = self._fit.directory.data().notes(self._fit.rank)
            print(f"memcallbacks:\n{explain(note, self._fit.rank, notes)}", file=sys.stderr)

    def _with_levels(self, stated: Oom) -> Oom:
        """What the error's message stated, and else what the last step's row has."""
        # A message may give only the kind of device.
        row = next((row for row in self._rows if row["device"].startswith(str(stated.device))), StepRow())
        device, last = row.get("device", stated.device), self._rows[0] if self._rows else StepRow()
        measured = Oom(
            fit=self._fit.number,
            next_step=last["step"] + 1 if last else self._fit.directory.next_step,
            allocated_bytes=row.get("allocated_bytes"),
            reserved_bytes=row.get("reserved_bytes"),
            rss_bytes=last.get("rss_bytes"),
            capacity_bytes=host_capacity() if device == "cpu" else row.get("device_total_bytes"),
            free_bytes=host_room() if device == "cpu" else None,
        )
        figures = {name: size for name, size in vars(stated).items() if "bytes" in name and size is not None}
        return replace(measured, device=device, error=stated.error, **figures)

    def _with_trace(self, note: Oom) -> Oom | None:
        """Add the op that asked, which is the step's last, and what was alive. None if there is no op."""
        rows = to_frame(log_table("steps", [row for row in self._rows if row["device"] == note.device]))
        traced = highest(traced_among(self._fit.directory.data(), rows))
        if not traced or not len(calls := np.flatnonzero(~traced.ops["op"].str.startswith("("))):
            return None
        op = traced.op_at(calls[-1])
        if note.error.startswith(("RuntimeError", "OutOfMemoryError")):  # a MemoryError comes from no op
            note = replace(note, op=op.op)
            if note.phase in ("other", "backward"):  # the traceback ends at `backward()`, or names no module
                module = note.module if op.module is None else op.module
                note = replace(note, phase=op.phase, module=module, source=op.source or note.source)
        alive = alive_at(traced.storages, op.peak_moment)
        # No backward pass came to show which of them are activations.
        is_saved = (alive["category"] == "temporary") & (alive["phase"] == "forward")
        alive = alive.assign(category=alive["category"].mask(is_saved, "activation"))
        return _with_storages(note, alive, int(op.peak_bytes), "other")

    def _with_heap(self, note: Oom, site: Site) -> Oom:
        alive = [
            seen._replace(name=seen.name or site.variables.get((seen.device, seen.address)))
            for seen in live_storages(self._fit.tracked, graphed="activation")
            if seen.device.startswith(str(note.device))
        ]
        # Python cannot see what autograd has saved, so where a graph was built the rest is taken for that.
        rest: Category = "activation" if note.builds_graph else "other"
        return _with_storages(note, storage_table(alive), note.allocated_bytes or 0, rest)

    def _save_snapshot(self) -> str | None:
        """Save the allocator's snapshot in the format of torch's viewer, and return the file's name."""
        with suppress(RuntimeError, AssertionError, OSError):  # cudaMallocAsync has none
            if torch.cuda.is_initialized():
                torch.cuda.memory._dump_snapshot(str(self._fit.writer.path / SNAPSHOT))
                return SNAPSHOT
        return None


def _with_storages(note: Oom, storages: pd.DataFrame, level: int, rest: Category) -> Oom:
    sizes: Any = {name: int(size) for name, size in storages.groupby("category")["size_bytes"].sum().items()}
    sizes[rest] = sizes.get(rest, 0) + max(level - sum(sizes.values()), 0)
    largest = storages.sort_values("size_bytes", ascending=False, kind="stable").head(_LARGEST)
    return replace(note, breakdown=sizes, tensors=msgspec.convert(plain_rows(largest), list[LiveStorage]))
