"""Finds what a user's path names: a run, or a file of torch's to import."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from memcallbacks.errors import FormatError, MemcallbacksError, UsageError
from memcallbacks.store.folder_data import FolderData
from memcallbacks.store.folders import MANIFEST, Address, Folder, real_address
from memcallbacks.store.notes import Opened, only
from memcallbacks.store.reserve import siblings
from memcallbacks.store.run_data import RunData

_SEARCH_DEPTH = 3  # as from a project's folder to lightning_logs/version_0/memory
_HANDLERS_TRACE = re.compile(r".*\.pt\.trace\.json(\.gz|\.zst)?")  # from `tensorboard_trace_handler`


def find(place: str | os.PathLike[str]) -> RunData | Folder:
    """The run or the file at a path or an fsspec URL; or the one run, or else trace, that a folder holds."""
    folder = Folder(place)
    with _readable(folder):
        return _find(folder)


@contextmanager
def _readable(folder: Folder) -> Iterator[None]:
    try:
        yield
    except MemcallbacksError:
        raise
    except Exception as error:  # each storage client has errors of its own
        raise FormatError(f"{folder} cannot be read ({error}). Check the path and its permissions.") from None


def _find(folder: Folder) -> RunData | Folder:
    if folder.is_file():
        return folder
    if folder.exists(MANIFEST):
        return FolderData(folder.address)
    if not folder.exists():
        raise FormatError(f"{folder} does not exist. Pass the folder that `results.path` names.")
    if runs := _runs_below(folder):
        return _as_one(runs, folder)
    if traces := [folder / name for name in folder.names() if _HANDLERS_TRACE.fullmatch(name)]:
        return traces[0] if len(traces) == 1 else _refuse_several(folder, traces, "profiler traces")
    raise FormatError(
        f"{folder} holds no run: there is no {MANIFEST} in it. Pass the folder that `results.path` names, "
        "or the file of a trace or a snapshot."
    )


def _runs_below(folder: Folder) -> list[Folder]:
    """The shallowest runs. Other tools have a manifest.json too, so a run must have a rank."""
    level = [folder]
    for _ in range(_SEARCH_DEPTH):
        inner = (folder for each in level for folder in each.folders())
        level = list({real_address(each.address): each for each in inner}.values())  # links give two names
        if found := list(filter(_is_run, level)):
            return found
    return []


def _is_run(folder: Folder) -> bool:
    return folder.exists(MANIFEST) and bool(folder.ranks())


def _as_one(runs: list[Folder], parent: Folder) -> FolderData:
    """The one run in these folders. Those of several nodes, side by side, open as one."""
    if len(runs) == 1:
        return FolderData(runs[0].address)
    homes = [(rank, each) for each in runs for rank in each.ranks()]
    run_ids = {str(FolderData(each.address).manifest.get("run_id")) for each in runs}
    if len(dict(homes)) < len(homes) or len(run_ids) > 1:
        _refuse_several(parent, runs, "runs")
    run = FolderData(runs[0].address, dict(homes))
    run.path = parent.address
    return run


def _refuse_several(folder: Folder, found: list[Folder], kind: str) -> NoReturn:
    shown = ", ".join(map(str, found[:5])) + (", ..." if len(found) > 5 else "")
    raise FormatError(f"{folder} holds {len(found)} {kind}. Pass one of them: {shown}")


class Arrivals:
    """The runs that turn up in a folder, below it, or in its numbered siblings. None need be there yet."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        self.folder = Folder(place)
        self._known: set[Address] = set()

    def latest(self) -> FolderData | None:
        """Of the runs that are new since the last call, the one that is running, or else began last."""
        with _readable(self.folder):
            if self.folder.is_file():
                raise UsageError(f"{self.folder} is a file. Pass a run's folder, or a log folder.")
            own = [self.folder] if _is_run(self.folder) else _runs_below(self.folder)
            new = [each for each in (*own, *self._siblings(own)) if each.address not in self._known]
            runs = [FolderData(each.address) for each in new]
            if not runs:
                return None
            named = {each.address for each in own}
            best = runs[0]
            if len(runs) > 1:
                best = max(runs, key=lambda run: (_is_running(run), run.path in named, _last_began(run) or 0))
            self._known.update(each.address for each in new)
            nodes = (run for run in runs if run.manifest.get("run_id") == best.manifest.get("run_id"))
            with suppress(FormatError):  # they are no nodes of one job, but a run and its continuation
                return _as_one([Folder(run.path) for run in nodes], self.folder)
            return best

    def _siblings(self, own: list[Folder]) -> list[Folder]:
        with suppress(Exception):  # the folder above may be closed to us, or be no folder
            if own == [self.folder]:
                return list(filter(_is_run, map(Folder, siblings(self.folder.address))))
        return []


def _is_running(run: RunData) -> bool:
    return any(run.status(rank) == "running" for rank in run.ranks()[:1])


def newer_sibling(run: RunData) -> Address | None:
    """The folder of a later run that was given this one's, and so got a numbered sibling of it."""
    if run.path is None or (began := _last_began(run)) is None:
        return None
    with suppress(Exception):  # each storage client has errors of its own
        for sibling in reversed(siblings(run.path)):
            with suppress(FormatError):  # it is no run
                if (_last_began(FolderData(sibling)) or 0) > began:
                    return sibling
    return None


def _last_began(run: RunData) -> float | None:
    fits = (note for rank in run.ranks()[:1] for note in only(Opened, run.notes(rank)))
    return max((note.time_s for note in fits), default=None)
