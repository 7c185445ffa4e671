"""Where a tracker's run is kept, and how a later fit or a resumed one carries on with it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from memcallbacks.errors import FormatError, warn
from memcallbacks.store.folders import MANIFEST, candidates, claim, new_manifest, rank_folder
from memcallbacks.store.reader import FolderRecords
from memcallbacks.store.records import MemoryRecords, Records
from memcallbacks.store.writer import Writer


@dataclass
class Location:
    """Plain data, so that it can be pickled to a spawned process."""

    folder: Path | None = None
    run_id: str | None = None
    earlier: Path | None = None  # the folder of the run that this one resumes

    def resume(self, folder: str, run_id: str) -> None:
        if self.folder is None:
            self.earlier, self.run_id = Path(folder), run_id

    def open(
        self, wanted: str | None, root: str, run_id: str, rank: int, world_size: int, facts: dict[str, Any]
    ) -> Writer:
        """A writer for this rank. `run_id` is the same on all ranks, and is used if the run has none yet."""
        if self.folder is None or not (self.folder / MANIFEST).exists():
            earlier = _records_at(self.earlier, self.run_id)
            # Two jobs that resume from one checkpoint must not write to the same files.
            if earlier is None or earlier.status(rank) == "running":
                self.run_id = run_id
            self.folder = _claim(wanted, root, new_manifest(self.run_id, world_size=world_size))
            if earlier and rank in earlier.ranks() and not rank_folder(self.folder, rank).exists():
                earlier.save_rank(rank, self.folder)
        return Writer(self.folder, rank, world_size=world_size, **facts)

    def next_numbers(self, rank: int) -> tuple[int, int]:
        """The fit and the step that follow the stored ones."""
        records = self.records()
        steps = records.log("steps", rank, ["fit", "step"])
        fit, step = (pc.max(steps[name]).as_py() for name in ("fit", "step"))
        last_step = max([-1 if step is None else step, *records.traced_steps(rank)])
        return (0 if fit is None else fit + 1), last_step + 1

    def records(self) -> Records:
        return _records_at(self.folder, self.run_id) or MemoryRecords(new_manifest(), self.folder)


def _records_at(folder: Path | None, run_id: str | None) -> FolderRecords | None:
    try:
        records = FolderRecords(folder) if folder else None
    except FormatError:
        return None
    return records if records and records.manifest.get("run_id") == run_id else None


def _claim(wanted: str | None, root: str, manifest: dict[str, Any]) -> Path:
    try:
        return claim(candidates(wanted, root), manifest)
    except OSError as error:
        spare = claim(candidates(f"{tempfile.gettempdir()}/memcallbacks-{manifest['run_id']}"), manifest)
        warn(
            f"cannot write to {wanted or root} ({error}), so the run is stored in {spare}. Pass another `dirpath`."
        )
        return spare
