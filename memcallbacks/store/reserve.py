"""Finds a run its folder. Files that only one process can create say whose it is, so nobody waits."""

import itertools
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from memcallbacks.store.folders import MANIFEST, Address, Folder, address_of, encode_manifest, real_address

DEFAULT_PARENT = "memory_logs"


def candidates(wanted: str | None, root: str = ".", first: int = 0) -> Iterator[Folder]:
    """The wanted folder and then its numbered siblings; without one, `memory_logs/version_N` under `root`.

    Numbers below `first` are passed over.
    """
    stem = _stem(wanted, root)
    if wanted is not None:
        yield Folder(stem.removesuffix("_"))
    yield from (Folder(f"{stem}{n}") for n in itertools.count(max(first, wanted is not None)))


def first_free(wanted: str | None, root: str, own: Address | None) -> int:
    """The lowest number among the candidates that no folder has but our `own`, from one listing."""
    with suppress(Exception):  # each storage client has errors of its own; the folders can still be tried
        taken = {number for number, place in _numbered(_stem(wanted, root)) if place != own}
        return next(n for n in itertools.count(wanted is not None) if n not in taken)
    return 0


def siblings(place: Address) -> list[Address]:
    """The folders that runs got because this one was taken, by number."""
    return [sibling for _, sibling in sorted(_numbered(_stem(str(place))))]


def _stem(wanted: str | None, root: str = ".") -> str:
    """What the numbered folders' addresses begin with."""
    if wanted is None:
        return f"{address_of(root)}/{DEFAULT_PARENT}/version_"
    return f"{real_address(wanted)}_"


def _numbered(stem: str) -> list[tuple[int, Address]]:
    parent, prefix = os.path.split(stem)
    found = (re.fullmatch(rf"{re.escape(prefix)}(0|[1-9][0-9]*)", name) for name in Folder(parent).names())
    return [(int(name[1]), address_of(stem + name[1])) for name in found if name]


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
