"""One fit under a budget: each training batch finds a plan on the model that suits it."""

import gc
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from memcallbacks.budget.entries import Entries, Entry
from memcallbacks.budget.limits import Limit, capacity
from memcallbacks.budget.peers import Peers
from memcallbacks.budget.planner import Planner
from memcallbacks.budget.sizes import Size, size_of
from memcallbacks.budget.training import Training
from memcallbacks.capture.objects import has_base
from memcallbacks.errors import PlanError
from memcallbacks.planning.checkpoints import device_of
from memcallbacks.planning.plan import parameter_digest
from memcallbacks.planning.probe.passes import Skipped
from memcallbacks.planning.recompute.module_spans import ModuleRecomputer
from memcallbacks.planning.recompute.patching import Handle, check_unplanned
from memcallbacks.planning.recompute.safety import bare_model
from memcallbacks.tracking.tracker import Tracker


class BudgetedFit:
    """Applies the quickest plan that suits each batch. All ranks must make the same calls."""

    def __init__(
        self, training: Training, limit: Limit, entries: Entries, level: str, *, verbose: bool
    ) -> None:
        if any(has_base(type(module), "DeepSpeedEngine") for module in training.model.modules()):
            raise PlanError("MemoryBudget cannot run DeepSpeed's step. Use DDP or FSDP2, or leave it out.")
        self._model = model = bare_model(training.model)
        check_unplanned(model)
        self._device, self._parameters = device_of(model), list(model.parameters())
        self._entries, self._peers = entries, Peers(are_many=training.has_peers)
        self._planner = Planner(self._peers, limit, entries, level, verbose=verbose)
        self._entry: Entry | None = None
        self._handle: Handle | None = None
        self._installers: dict[int, Callable[[], Handle]] = {}  # by the id of an entry

        dtypes = sorted({str(parameter.dtype) for parameter in self._parameters})
        sizes = self._peers.gather(capacity(self._device) if limit.share or self._device.type != "cpu" else 0)
        self._setting = f"{limit} {level} {parameter_digest(model)} {dtypes} {len(sizes)}x{min(sizes)}"

    def close(self) -> None:
        self._apply(None)
        self._peers.close()

    def before_step(self, training: Training, batch: Any) -> None:
        trained = zlib.crc32(bytes(parameter.requires_grad for parameter in self._parameters))
        optimizers = [type(optimizer).__name__ for optimizer in training.optimizers]
        facts = self._setting, training.precision, training.zero_grad, optimizers, trained
        self._entries.conditions = " ".join(map(str, facts))

        known, size = self._entries.current(), size_of(batch)
        own = {number for number, entry in enumerate(known) if entry.suits(size)}
        try:
            if suited := sorted(set.intersection(*self._peers.gather(own))):
                entry = min((known[number] for number in suited), key=Entry.cost)
                self._planner.tell("start", "it goes on with the plans that it has made before.")
            else:
                entry = self._add_entry(training, batch, size)
        except Skipped:  # perhaps on another rank alone
            self._apply(max(known, key=Entry.cost, default=None))
            return
        self._apply(entry)
        self._planner.has_begun = True
        most = entry.most_reserved_bytes
        if (
            self._device.type == "cuda"
            and most is not None
            and torch.cuda.memory_reserved(self._device) > most
        ):
            torch.cuda.empty_cache()

    def _add_entry(self, training: Training, batch: Any, size: Size) -> Entry:
        self._apply(None)
        with ExitStack() as stack:
            for tracker in Tracker.running:
                stack.enter_context(tracker.outside_step(batch))
            self._entries.all.append(entry := self._planner.entry_for(training, batch, size))
            gc.collect()  # what planning has left in cycles would hold this batch
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # the probe's blocks would be in the way of a real step's
        return entry

    def _apply(self, entry: Entry | None) -> None:
        if entry is self._entry and (self._handle is None or self._handle._is_intact()):
            return
        if self._handle:
            self._handle.remove()
        self._entry = self._handle = None
        if id(entry) in self._installers:
            self._handle = self._installers[id(entry)]()
        elif entry and (entry.plan or entry.cache_off):
            model = self._model
            self._handle = (
                entry.plan.apply(model) if entry.plan else ModuleRecomputer(model, (), {}).install()
            )
            self._installers[id(entry)] = self._handle._installer()
        self._entry = entry
