"""Finds a run its folder. Files that only one process can create say whose it is, so nobody waits."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from memcallbacks.store.folders import MANIFEST, Folder, address_of, encode_manifest

DEFAULT_PARENT = "memory_logs"


def candidates(wanted: str | None, root: str = ".") -> Iterator[Folder]:
    """The wanted folder and then its numbered siblings; without one, `memory_logs/version_N` under `root`."""
    if wanted is None:
        return (Folder(root) / f"{DEFAULT_PARENT}/version_{n}" for n in itertools.count())
    first = address_of(wanted)
    first = first.resolve() if isinstance(first, Path) else first
    return map(Folder, itertools.chain([first], (f"{first}_{n}" for n in itertools.count(1))))


def reserve(folders: Iterable[Folder], manifest: dict[str, Any], start: int, start_id: str) -> Folder:
    """The first folder that is free, or that holds this run and has not been taken for its `start`th start.

    All ranks of a job come with one `start_id`, so they end up together, and two jobs never do.
    """

    def take(folder: Folder) -> bool:
        if folder.is_file() or (folder.ranks() and not folder.exists(MANIFEST)):
            return False
        if not _create_or_match(folder, MANIFEST, manifest, "run_id"):
            return False
        is_new = manifest["run_id"] == start_id
        return is_new or _create_or_match(folder, f"starts/{start}.json", {"start_id": start_id}, "start_id")

    return next(filter(take, folders))


def _create_or_match(folder: Folder, name: str, content: dict[str, Any], key: str) -> bool:
    if folder.create(name, encode_manifest(content)):
        return True
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        for _ in range(100):  # another rank may have made it an instant ago, and not written it yet
            if found := folder.read(name):
                return bool(json.loads(found)[key] == content[key])
            time.sleep(0.01)
    return False
