"""The writer for a remote run: object stores cannot append, so it writes locally and uploads what changed."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from memcallbacks.errors import warn
from memcallbacks.store.folders import Folder
from memcallbacks.store.notes import Opened, Status
from memcallbacks.store.schema import Row
from memcallbacks.store.writer import Writer

UPLOAD_EVERY_S = 300  # an epoch may take days


class UploadingWriter(Writer):
    """Writes into `staging`, a temporary folder that a good last upload removes.

    That folder holds what `remote` has of this rank; or more, if `remote` `is_behind`.
    """

    def __init__(self, staging: Path, remote: Folder, rank: int, is_behind: bool, opened: Opened) -> None:
        self._staging, self._remote = staging, remote
        self._uploaded = dict.fromkeys(self._sizes(), -1) if is_behind else self._sizes()
        self._has_failed = False
        self._due_at = 0.0
        super().__init__(staging, rank, opened)
        self._upload()  # from now on, other jobs see that this run is being written

    def _sizes(self) -> dict[str, int]:
        """The size of each staged file, which says whether it has changed, as files only grow."""
        files = (path for path in self._staging.glob("rank*/**/[!.]*") if path.is_file())
        return {path.relative_to(self._staging).as_posix(): path.stat().st_size for path in files}

    def append(self, table: str, rows: Sequence[Row]) -> None:
        super().append(table, rows)
        if time.monotonic() > self._due_at:
            self._upload()

    def end_epoch(self) -> None:
        self._upload()

    def close(self, status: Status) -> None:
        super().close(status)
        if self._upload():
            shutil.rmtree(self._staging, ignore_errors=True)

    def _upload(self) -> bool:
        self._due_at = time.monotonic() + UPLOAD_EVERY_S
        try:
            sizes = self._sizes()
            # Each file comes after those that it tells of. The notes say that the rank has finished.
            for name in sorted(
                sizes, key=lambda name: (name.count("/") < 2, "/steps/" in name, "/ops/" in name)
            ):
                if self._uploaded.get(name) != sizes[name]:
                    self._remote.write(name, (self._staging / name).read_bytes())
                    self._uploaded[name] = sizes[name]
            for name in [name for name in self._uploaded if name.endswith(".jsonl") and name not in sizes]:
                if name.removesuffix(".jsonl") + ".parquet" in sizes:
                    self._remote.remove(name)
                    del self._uploaded[name]
        except Exception as error:  # each storage client has errors of its own
            if not self._has_failed:
                self._has_failed = True
                warn(
                    f"cannot upload to {self._remote} ({error!r}). Training goes on and each epoch tries "
                    f"again. Until one succeeds, the run stays in {self._staging}."
                )
            return False
        return True
