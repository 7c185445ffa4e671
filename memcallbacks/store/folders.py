"""Finds a run its folder. The manifest says whose a folder is, so ranks and jobs need not talk to each other."""

import itertools
import json
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memcallbacks.errors import FormatError
from memcallbacks.store.schema import FORMAT, VERSION

MANIFEST = "manifest.json"
DEFAULT_PARENT = "memory_logs"


def new_manifest(run_id: str | None = None, **facts: Any) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "run_id": run_id or uuid.uuid4().hex, **facts}


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FormatError(f"{path} cannot be read ({error}). Restore it from a copy of the run.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FormatError(f"{path} is not the manifest of a memcallbacks run. Pass the run's own folder.")
    if manifest.get("version") != VERSION:
        raise FormatError(
            f"{folder} has format version {manifest.get('version')!r}, and this release reads version "
            f"{VERSION}. Upgrade memcallbacks to open it."
        )
    return manifest


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}"


def candidates(wanted: str | None, root: str = ".") -> Iterator[Path]:
    """The wanted folder and then its numbered siblings; without one, `memory_logs/version_N` under `root`."""
    if wanted is None:
        return (Path(root, DEFAULT_PARENT, f"version_{n}").absolute() for n in itertools.count())
    first = Path(wanted).resolve()
    return itertools.chain([first], (first.with_name(f"{first.name}_{n}") for n in itertools.count(1)))


def claim(folders: Iterator[Path], manifest: dict[str, Any]) -> Path:
    """The first folder that is free or already holds this run."""
    return next(folder for folder in folders if _take(folder, manifest))


def _take(folder: Path, manifest: dict[str, Any]) -> bool:
    if folder.is_file():
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with open(folder / MANIFEST, "x", encoding="utf-8") as file:
            file.write(json.dumps(manifest, indent=2) + "\n")
        return True
    except FileExistsError:
        pass
    for _ in range(100):  # another rank may have made it an instant ago, and not written it yet
        if os.path.getsize(folder / MANIFEST):
            break
        time.sleep(0.01)
    try:
        return bool(read_manifest(folder).get("run_id") == manifest["run_id"])
    except FormatError:
        return False


def find_run(path: Path) -> Path:
    """The run at `path`, or the one that a log folder holds."""
    for depth in range(4):
        found = sorted(file.parent for file in path.glob("*/" * depth + MANIFEST))
        found = [folder for folder in found if depth == 0 or any(folder.glob("rank*"))]
        if len(found) == 1:
            return found[0]
        if found:
            shown = ", ".join(map(str, found[:5])) + (", ..." if len(found) > 5 else "")
            raise FormatError(f"{path} holds {len(found)} runs. Pass one of them: {shown}")
    raise FormatError(
        f"{path} holds no run: there is no {MANIFEST} in it. Pass the folder that `results.path` names."
    )
