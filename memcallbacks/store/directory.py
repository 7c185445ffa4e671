"""Where a tracker's run is kept, and how a later fit or a resumed one carries on with it."""

import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from memcallbacks.errors import warn
from memcallbacks.store.child_path import ChildRunPath
from memcallbacks.store.folder_data import FolderData
from memcallbacks.store.folders import (
    MANIFEST,
    Address,
    Folder,
    address_of,
    encode_manifest,
    new_manifest,
    real_address,
)
from memcallbacks.store.notes import Note, Opened, only
from memcallbacks.store.reserve import candidates, first_free, reserve
from memcallbacks.store.run_data import MemoryData, RunData
from memcallbacks.store.upload import UploadingWriter
from memcallbacks.store.writer import Writer

_STATE_VERSION = 1


class _Start(NamedTuple):
    """What the ranks must agree on as a fit begins.

    `number` counts the run's earlier starts, and `free` is the first numbered folder that is worth a try.
    """

    start_id: str
    run_id: str
    number: int = 0
    fit: int = 0
    step: int = 0
    free: int = 0


class RunDirectory:
    """The folder of a tracker's run, which its fits share, spawned processes' too.

    `dirpath` is the folder that the user chose, if they did. They are told when the run goes elsewhere.
    """

    def __init__(self, dirpath: str | os.PathLike[str] | None = None) -> None:
        self.dirpath = dirpath
        self.next_fit = self.next_step = 0  # as `open` found them
        self._folder: Address | None = None
        self._run_id: str | None = None
        self._earlier: Address | None = None  # the folder of the run that this one resumes
        self._staged: dict[int, Path] = {}  # by rank, the local side of a remote folder
        self.child_path = ChildRunPath()

    @property
    def folder(self) -> Address | None:
        if message := self.child_path.collect():
            self._folder, self._run_id = address_of(message["folder"]), message["run_id"]
        return self._folder

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs to continue this run, in built-in types."""
        folder = self.folder or self._earlier
        return {"version": _STATE_VERSION, "path": folder and str(folder), "run_id": self._run_id}

    def resume(self, state: dict[str, Any]) -> None:
        """Before the first fit: continue the run that `state` came from, in whichever folder the fit gets."""
        if state.get("version") == _STATE_VERSION and state.get("path") and self.folder is None:
            self._earlier, self._run_id = address_of(state["path"]), state["run_id"]

    def reopen(self, state: dict[str, Any], child_path: tuple[int, str] | None) -> None:
        """Continue the run that `state` came from, in its own folder."""
        self.resume(state)
        self._folder, self.child_path = self._earlier, ChildRunPath(child_path)

    def open(
        self, wanted: str | None, root: str, agree: Callable[[str], str], rank: int, opened: Opened
    ) -> Writer:
        """A writer for this rank. `agree` turns each rank's proposal into the one that all of them get."""
        history = self._data_at(self.folder) or self._data_at(self._earlier)
        if history and history.simulated != opened.simulated:  # a simulation may resume a real checkpoint
            history = None
        own = _proposal(history and history.view(), rank)
        own = own._replace(free=first_free(wanted, root, history.path if history else None))
        start = _Start(*json.loads(agree(json.dumps(own))))
        manifest = new_manifest(start.run_id, world_size=opened.world_size)
        opened = replace(opened, start=start.number)
        ours = [Folder(self._folder)] if history and self._folder == history.path and self._folder else []
        try:
            folders = itertools.chain(ours, candidates(wanted, root, start.free))
            folder = reserve(folders, manifest, start.number, start.start_id)
            writer = self._writer(folder, history, rank, opened)
            if (
                rank == 0
                and self.dirpath
                and folder.address not in (self._folder, real_address(self.dirpath))
            ):
                warn(
                    f"{self.dirpath} is taken by another run, so this one is stored in {folder}. Remove the "
                    "old run before training, or pass another `dirpath`."
                )
        except Exception as error:  # each storage client has errors of its own
            spare = candidates(f"{tempfile.gettempdir()}/memcallbacks-{start.start_id}")
            folder = reserve(spare, manifest, start.number, start.start_id)
            warn(
                f"cannot write to {wanted or root} ({error}), so the run is stored in {folder}. "
                "Pass another `dirpath`."
            )
            writer = self._writer(folder, history, rank, opened)
        self._folder, self._run_id = folder.address, start.run_id
        self.child_path.leave({"folder": str(folder), "run_id": start.run_id})
        # A rank may be ahead of the agreement, as when an elastic job restarts and finds the old one.
        fit, step = FolderData(writer.path.parent).next_numbers([rank])
        self.next_fit, self.next_step = max(fit, start.fit), max(step, start.step)
        return writer

    def _writer(self, folder: Folder, history: FolderData | None, rank: int, opened: Opened) -> Writer:
        if history:
            present = folder.ranks()
            for other in history.ranks():  # a job that resumes with fewer ranks takes the others along
                if other % opened.world_size == rank and other not in present:
                    history.save_rank(other, folder)
        if isinstance(folder.address, Path):
            self._staged = {}
            return Writer(folder.address, rank, opened)
        staging = self._staged.get(rank) if folder.address == self._folder else None
        is_behind = staging is not None and staging.exists()  # the last fit's upload failed
        if staging is None or not is_behind:
            staging, remote = Path(tempfile.mkdtemp(prefix="memcallbacks-")), FolderData(folder.address)
            (staging / MANIFEST).write_bytes(encode_manifest(remote.manifest))
            if rank in remote.ranks():
                remote.save_rank(rank, Folder(staging))
        self._staged = {rank: staging}
        return UploadingWriter(staging, folder, rank, is_behind, opened)

    def data(self, warnings: Iterable[Note] = ()) -> RunData:
        """The stored run, or else an empty one that has only the tracker's warnings."""
        stored = self._data_at(self.folder or self._earlier)
        return stored or MemoryData(new_manifest(), self.folder, facts=list(warnings))

    def _data_at(self, address: Address | None) -> FolderData | None:
        """Our run, if it is at this address. Of a remote one that cannot be reached, what is still local."""
        staged = {rank: Folder(path) for rank, path in self._staged.items() if path.exists()}
        for place in [address, *(folder.address for folder in staged.values())] if address else []:
            with suppress(Exception):  # each storage client has errors of its own
                run = FolderData(place, staged)
                return run if run.manifest.get("run_id") == self._run_id else None
        return None


def _proposal(history: FolderData | None, rank: int) -> _Start:
    start_id = uuid.uuid4().hex
    if history is None:
        return _Start(start_id, start_id)
    ranks = history.ranks()
    status = history.status(rank) if rank in ranks else None
    # Ranks that finished together have the same numbers; after a crash some are a step behind.
    fit, step = history.next_numbers([rank] if status == "finished" else ranks)
    if status == "running":  # another job writes there, so this one branches off
        return _Start(start_id, start_id, 0, fit, step)
    notes = [note for each in ([rank] if status else ranks[:1]) for note in history.notes(each)]
    last_start = max((note.start for note in only(Opened, notes)), default=0)
    return _Start(start_id, history.manifest["run_id"], last_start + 1, fit, step)
