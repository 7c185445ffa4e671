"""Where reports are written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memcallbacks.errors import UsageError
from memcallbacks.store.folders import MANIFEST, written_whole
from memcallbacks.store.run_data import RunData


@contextmanager
def replacing(path: Path, run: RunData) -> Iterator[Path]:
    """A path to write to. It becomes `path` once it is whole, so a failure leaves an earlier file be."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file to write.")
    if isinstance(run.path, Path) and _is_part_of(path.resolve(), run.path):
        raise UsageError(f"{path} is part of the run that is being read. Write somewhere else.")
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        yield path
        return
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with written_whole(path.resolve()) as partial:
        yield partial


def _is_part_of(path: Path, folder: Path) -> bool:
    """Whether a resolved path is the run's. Any of a run's parts may be a link to another disk."""
    parts = (folder / MANIFEST, *folder.glob("rank[0-9]*"), *folder.glob("rank[0-9]*/*"))
    return path == folder.resolve() or any(path.is_relative_to(os.path.realpath(part)) for part in parts)
