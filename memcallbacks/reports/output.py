"""Where reports are written."""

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
    if isinstance(run.path, Path) and _is_part_of(path.resolve(), run.path.resolve()):
        raise UsageError(f"{path} is part of the run that is being read. Write somewhere else.")
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        yield path
        return
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with written_whole(path.resolve()) as partial:
        yield partial


def _is_part_of(path: Path, folder: Path) -> bool:
    return path in (folder, folder / MANIFEST) or any(map(path.is_relative_to, folder.glob("rank[0-9]*")))
