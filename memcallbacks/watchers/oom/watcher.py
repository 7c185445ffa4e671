"""Stores and prints what is known when memory runs out, while the failed step's tensors are still there."""

import sys
from contextlib import suppress
from dataclasses import replace

import torch

from memcallbacks.analysis.selection import traced_among
from memcallbacks.capture.tensors.live_table import everything
from memcallbacks.capture.tensors.models import TrackedModels
from memcallbacks.capture.torch_private import nodes_made
from memcallbacks.diagnosis.oom import explain
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.notes import Oom
from memcallbacks.store.run_data import to_frame
from memcallbacks.store.schema import StepRow, log_table
from memcallbacks.watchers.base import Fit, Watcher
from memcallbacks.watchers.host import host_capacity, host_room
from memcallbacks.watchers.oom.contents import with_heap, with_trace
from memcallbacks.watchers.oom.exception import find_oom
from memcallbacks.watchers.oom.site import Place, Site, site_of

SNAPSHOT = "oom_snapshot.pickle"

_PRINTED = 2  # a search for the largest batch runs out again and again
_SCANNED = 16  # later errors are noted without their tensors, which take a scan of the heap


class OutOfMemoryWatcher(Watcher):
    """Notes each out-of-memory error, and prints the first few and the last."""

    def __init__(self, fit: Fit, *, prints: bool = True) -> None:
        self._fit, self._prints = fit, prints
        self._rows: list[StepRow] = []
        self._errors = self._nodes_at = 0
        self._built_graph = False
        self._unprinted: Oom | None = None
        self._left_by_optimizer: dict[Place, int] = {}  # unnamed storages, and the moments of their births

    def step_began(self, step: StepRow) -> None:
        self._nodes_at = nodes_made()

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        if rows:
            self._rows, self._unprinted = rows, None
            self._built_graph = nodes_made() > self._nodes_at
            self._left_by_optimizer = {
                place: row.born_moment
                for place, row in (decoded.survivors.items() if decoded else ())
                if row.phase == "optimizer" and row.tensor is None
            }

    def failed(self, error: BaseException, step: StepRow | None) -> None:
        if (found := find_oom(error)) is None:
            return
        self._errors += 1
        oom_error, note = found
        site = site_of(oom_error, self._fit.tracked.names().modules)
        note = replace(self._with_levels(note), phase=site.phase, module=site.module, source=site.source)
        note = replace(note, moved_bytes=site.moved_bytes)
        if step:
            note = replace(note, step=step["step"], stage=step["stage"], builds_graph=self._built_graph)
        is_early = self._errors <= _SCANNED
        with suppress(MemoryError):  # the host may have no room for these details
            from_trace = self._with_trace(note, site) if step and step["traced"] else None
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
        if note and self._prints:
            notes = self._fit.directory.data().notes(self._fit.rank)
            print(f"memcallbacks:\n{explain(note, self._fit.rank, notes)}", file=sys.stderr)

    def _with_levels(self, stated: Oom) -> Oom:
        """What the error's message stated, and else what the last step's row has."""
        # A message may give only the kind of device. Then the fullest one is the likeliest.
        rows = (row for row in self._rows if row["device"].startswith(str(stated.device)))
        row = max(rows, key=lambda row: row.get("device_used_bytes") or 0, default=StepRow())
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
        return replace(
            measured, device=device, error=stated.error, stated_cause=stated.stated_cause, **figures
        )

    def _with_trace(self, note: Oom, site: Site) -> Oom | None:
        # The profiler has nothing of other threads. A trace may know nothing of a model that has not yet run.
        if (site.on_other_thread and self._fit.engine == "profiler") or site.moved_bytes is not None:
            return None
        devices = traced_among(self._fit.directory.data(), to_frame(log_table("steps", self._rows)))
        state = [at for place, at in self._left_by_optimizer.items() if site.roles.get(place) == "optimizer"]
        # Beside other replicas, the op that failed need not be the step's last, but is its device's.
        devices = [each for each in devices if each.device == note.device or not site.on_other_thread]
        return with_trace(note, devices, state)

    def _with_heap(self, note: Oom, site: Site) -> Oom:
        given = self._fit.tracked
        models, optimizers = ([], []) if given.models and given.optimizers else everything()
        tracked = TrackedModels(given.models or models, given.optimizers or optimizers)
        tracked.batch = given.batch
        ended = (row for row in self._rows if row["device"] == note.device and row["step"] == note.step)
        return with_heap(note, site, tracked, next(ended, StepRow()).get("allocated_bytes"))

    def _save_snapshot(self) -> str | None:
        """Save the allocator's snapshot in the format of torch's viewer, and return the file's name."""
        with suppress(RuntimeError, AssertionError, OSError):  # cudaMallocAsync has none
            if torch.cuda.is_initialized():
                torch.cuda.memory._dump_snapshot(str(self._fit.writer.path / SNAPSHOT))
                return SNAPSHOT
        return None
