"""The public face of a stored run. Nothing here needs torch."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from memcallbacks.analysis import epochs, modules, ops, tensors
from memcallbacks.analysis.peak import Peak, peak
from memcallbacks.analysis.selection import select
from memcallbacks.errors import FormatError
from memcallbacks.reports.summary import summary
from memcallbacks.store.folders import find_run
from memcallbacks.store.reader import FolderRecords
from memcallbacks.store.records import Records, Where


class Run:
    """The results of tracking: get one from a tracker's `results` or from `memcallbacks.load`.

    Tables are new pandas DataFrames, read from the run's files on each call. Sizes are in bytes, and unknown is
    null. Every table takes `global_rank` and `device` as filters. A method about one step takes `step`, and by
    default uses the traced step with the highest peak; it raises ValueError for a step that was not traced.
    """

    def __init__(self, records: Records) -> None:
        self._records = records

    @property
    def path(self) -> Path | None:
        """The run's folder, or the file that it was imported from. None before the first fit."""
        return self._records.path

    @property
    def status(self) -> dict[int, str]:
        """How each rank ended: "finished", "failed", "interrupted" or "killed"; or "running"."""
        return {rank: self._records.status(rank) for rank in self._records.ranks()}

    def steps(self, *, global_rank: int | None = None, device: Any = None) -> pd.DataFrame:
        """One row per step and device: its levels at the start and end, its peak, and its duration."""
        return self._records.frame("steps", Where(global_rank, device))

    def epochs(self, *, global_rank: int | None = None, device: Any = None) -> pd.DataFrame:
        """One row per fit, epoch, stage and device. The peak includes the time between steps."""
        return epochs.epochs(self._records, Where(global_rank, device))

    def regions(
        self, *, step: int | None = None, global_rank: int | None = None, device: Any = None
    ) -> pd.DataFrame:
        """One row per device for each time that a `region` ran, traced or not, in the order that they began."""
        table = self._records.frame("regions", Where(global_rank, device))
        table = table if step is None else table[(table["step"] == step).fillna(False)]
        return table.sort_values(["global_rank", "time_s", "depth"], kind="stable", ignore_index=True)

    def ops(
        self,
        *,
        step: int | None = None,
        epoch: int | None = None,
        categories: bool = False,
        global_rank: int | None = None,
        device: Any = None,
    ) -> pd.DataFrame:
        """One row per op call, in order, of all traced steps or of one step or epoch.

        Allocations and frees outside any op have rows too. `categories=True` adds each category's level after
        the op, as `live_activation_bytes` and so on.
        """
        return ops.ops(self._records, Where(global_rank, device), step, epoch, categories)

    def top_ops(
        self,
        n: int = 20,
        *,
        by: str | None = None,
        category: str | None = None,
        step: int | None = None,
        epoch: int | None = None,
        global_rank: int | None = None,
        device: Any = None,
    ) -> pd.DataFrame:
        """The `n` op calls with the highest `alloc_bytes`, or another column named in `by`.

        With `category`, only ops that make that kind of storage, and only those bytes in `alloc_bytes`;
        "workspace" ranks by `workspace_bytes`. With `epoch`, each label's highest over that epoch's traced steps.
        """
        return ops.top_ops(self._records, Where(global_rank, device), n, by, category, step, epoch)

    def modules(
        self,
        *,
        depth: int | None = None,
        step: int | None = None,
        global_rank: int | None = None,
        device: Any = None,
    ) -> pd.DataFrame:
        """One row per module and device, down to `depth`. Children are included, except in `self_` columns."""
        return modules.modules(self._records, Where(global_rank, device), step, depth)

    def tensors(
        self,
        at: int | str = "peak",
        *,
        step: int | None = None,
        global_rank: int | None = None,
        device: Any = None,
    ) -> pd.DataFrame:
        """One row per storage alive on one device at "peak", "start" or "end", or after an `op_index`.

        What has no name is one `other` row, so the sizes sum to the level at that moment.
        """
        return tensors.tensors(self._records, select(self._records, Where(global_rank, device), step), at)

    def breakdown(
        self,
        at: int | str = "peak",
        *,
        step: int | None = None,
        global_rank: int | None = None,
        device: Any = None,
    ) -> pd.DataFrame:
        """The same level as `tensors(at)`, with one row per category."""
        return tensors.breakdown(self._records, select(self._records, Where(global_rank, device), step), at)

    def peak(self, *, global_rank: int | None = None, device: Any = None) -> Peak:
        """The highest level of the whole run, traced or not, and where it happened."""
        return peak(self._records, Where(global_rank, device))

    def summary(self) -> str:
        """One screen of text: print it."""
        return summary(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Copy the run so far to a new or empty folder, which `memcallbacks.load` opens."""
        folder = Path(path).expanduser()
        self._records.save(folder)
        return folder

    def __repr__(self) -> str:
        return f"<memcallbacks.Run {self.path or '(not begun)'}>"


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run's folder, or a log folder that holds one run.

    Raises:
        ValueError: If there is no run there that this release can read.
    """
    location = Path(path).expanduser()
    if not location.exists():
        raise FormatError(f"{location} does not exist. Pass the folder that `results.path` names.")
    return Run(FolderRecords(find_run(location).absolute()))
