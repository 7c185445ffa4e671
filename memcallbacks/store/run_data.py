"""What analyses read a run through, wherever it is kept."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from memcallbacks.errors import UsageError
from memcallbacks.events.model import Site
from memcallbacks.options import device_label, is_index
from memcallbacks.store.folders import MANIFEST, Address, Folder, encode_manifest, rank_name
from memcallbacks.store.notes import FAULT, STORE, Closed, Message, Note, Opened, Status, only
from memcallbacks.store.schema import LOGS, SCHEMAS, TRACES, conform
from memcallbacks.store.writer import NOTES, encode_note, encode_parquet, part_name

_MOST_RANKS = 2**20  # a damaged manifest must not make us list billions
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


@dataclass(frozen=True)
class Filter:
    """The two filters that every table takes."""

    global_rank: int | None = None
    device: Any = None

    @property
    def device_name(self) -> str:
        return device_label(self.device)


NO_FILTER = Filter()


class RunData(ABC):
    """A run's tables and notes, rank by rank."""

    path: Address | None
    manifest: dict[str, Any]

    @abstractmethod
    def ranks(self) -> list[int]: ...

    @abstractmethod
    def log(
        self, name: str, rank: int, columns: Sequence[str] | None = None, step: int | None = None
    ) -> pa.Table:
        """One of the tables in `LOGS`, or only one `step`'s rows of it."""

    @abstractmethod
    def traced_steps(self, rank: int) -> list[int]: ...

    @abstractmethod
    def trace(self, name: str, rank: int, step: int) -> pa.Table:
        """One of the tables in `TRACES`."""

    @abstractmethod
    def notes(self, rank: int) -> list[Note]: ...

    def view(self) -> "RunData":
        """The run for the length of one question. It may remember what it has read."""
        return self

    def status(self, rank: int) -> Status:
        notes = self.notes(rank)
        last = next((note for note in reversed(notes) if isinstance(note, Opened | Closed)), Closed())
        if isinstance(last, Opened):
            return "running" if self._is_alive(rank, last) else "killed"
        # No later fit makes up for steps that were lost. Release 0.1.0 told of those only in a message.
        has_gap = any(note.status == "stopped" for note in only(Closed, notes))
        has_gap |= any(note.topic in (FAULT, STORE) for note in only(Message, notes))
        return "stopped" if has_gap and last.status == "finished" else last.status

    def _is_alive(self, rank: int, opened: Opened) -> bool:
        return False

    def last_op(self, rank: int) -> Site:
        """The op and line that came last in a rank that is running or was killed, if they are known."""
        return Site()

    def _last_opened(self) -> Opened | None:
        opened = [note for rank in self.ranks()[:1] for note in only(Opened, self.notes(rank))]
        return opened[-1] if opened else None

    @property
    def engine(self) -> str | None:
        return opened.engine if (opened := self._last_opened()) else None

    @property
    def simulated(self) -> str | None:
        return opened.simulated if (opened := self._last_opened()) else None

    @property
    def sizes_are_requested(self) -> bool:
        """Whether sizes are those asked for, before the allocator rounded them up, as in a snapshot."""
        return self.manifest.get("sizes") == "requested"

    def missing_ranks(self) -> list[int]:
        """The ranks that the job had and of which nothing is here: on another node's disk, or dead early."""
        ranks = self.ranks()
        sizes = [note.world_size for rank in ranks[:1] for note in only(Opened, self.notes(rank))]
        sizes.append(size if is_index(size := self.manifest.get("world_size", 0)) else 0)
        return sorted(set(range(min(max(sizes), _MOST_RANKS))) - set(ranks))

    def ranks_in(self, where: Filter) -> list[int]:
        ranks = self.ranks()
        if where.global_rank is None:
            return ranks
        if not is_index(where.global_rank) or where.global_rank not in ranks:
            raise UsageError(
                f"global_rank={where.global_rank!r} is not in this run: it has {listing(ranks)}."
            )
        return [int(where.global_rank)]

    def frame(
        self,
        name: str,
        where: Filter = NO_FILTER,
        columns: Sequence[str] | None = None,
        keep: Callable[[pa.Table], pa.Table] = lambda table: table,
    ) -> pd.DataFrame:
        """A table of `LOGS` over the wanted ranks. `columns` must include `device` to filter by it.

        `keep` picks from each rank's rows as they are read, so that all ranks' are never held at once.
        """
        tables = [keep(_on(where, self.log(name, rank, columns))) for rank in self.ranks_in(where)]
        return self.joined(tables or [empty(name, columns)], where)

    def joined(self, tables: list[pa.Table], where: Filter = NO_FILTER) -> pd.DataFrame:
        table = _on(where, pa.concat_tables(tables))
        if where.device is not None and not len(table):
            self._check_device(where)
        return to_frame(table)

    def _check_device(self, where: Filter) -> None:
        tables = (self.log("steps", rank, ["device"]) for rank in self.ranks_in(where))
        devices = sorted({device for table in tables for device in table["device"].unique().to_pylist()})
        if devices and where.device_name not in devices:
            raise UsageError(f"device={where.device!r} is not in this run. It has {', '.join(devices)}.")

    def save(self, place: str | os.PathLike[str]) -> Address:
        """Copy the run to a new or empty folder, local or at a URL."""
        folder = Folder(place)
        if folder.is_file() or folder.names():
            raise UsageError(f"{folder} is not empty, and nothing is ever overwritten. Choose a new folder.")
        try:
            for rank in self.ranks():
                self.save_rank(rank, folder)
            folder.write(MANIFEST, encode_manifest(self.manifest))  # last, so that half a copy does not open
        except OSError as error:
            raise UsageError(f"{folder} cannot be written ({error}). Choose another folder.") from error
        return folder.address

    def save_rank(self, rank: int, folder: Folder) -> None:
        # Without it, the copy of a run that is being written would look killed once this process ends.
        ending = b"\n%b\n" % encode_note(Closed()) if self.status(rank) == "running" else b""
        for name, data in self._files(rank):
            folder.write(f"{rank_name(rank)}/{name}", data + ending if name == NOTES else data)

    def _files(self, rank: int) -> Iterator[tuple[str, bytes]]:
        """The names and contents of a rank's files."""
        yield NOTES, b"".join(encode_note(note) + b"\n" for note in self.notes(rank))
        for name in LOGS:
            yield part_name(name, 0), encode_parquet(self.log(name, rank))
        for step in self.traced_steps(rank):
            for name in TRACES:
                yield part_name(name, step), encode_parquet(self.trace(name, rank, step))


@dataclass
class MemoryData(RunData):
    """One rank's tables that are in no folder: an imported file, or a run that has not begun."""

    manifest: dict[str, Any]
    path: Address | None = None
    rank: int = 0
    logs: dict[str, pa.Table] = field(default_factory=dict)
    traces: dict[int, dict[str, pa.Table]] = field(default_factory=dict)
    facts: list[Note] = field(default_factory=list)

    def ranks(self) -> list[int]:
        return [self.rank]

    def log(
        self, name: str, rank: int, columns: Sequence[str] | None = None, step: int | None = None
    ) -> pa.Table:
        blank = empty(name, columns)
        return conform(of_step(self.logs[name], step), blank.schema) if name in self.logs else blank

    def traced_steps(self, rank: int) -> list[int]:
        return sorted(self.traces)

    def trace(self, name: str, rank: int, step: int) -> pa.Table:
        return self.traces[step][name]

    def notes(self, rank: int) -> list[Note]:
        return self.facts


def _on(where: Filter, table: pa.Table) -> pa.Table:
    return table if where.device is None else table.filter(pc.equal(table["device"], where.device_name))


def of_step(table: pa.Table, step: int | None) -> pa.Table:
    return table if step is None else table.filter(pc.equal(table["step"], step))


def empty(name: str, columns: Sequence[str] | None = None) -> pa.Table:
    table = SCHEMAS[name].empty_table()
    return table if columns is None else table.select(list(columns))


def to_frame(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas(types_mapper=_NULLABLE.get, use_threads=False)  # a thread pool would outlive us
    for name in {"tensor_shape", "batch_shape"}.intersection(frame):
        shapes = [None if shape is None else tuple(shape) for shape in table[name].to_pylist()]
        frame[name] = pd.Series(shapes, dtype=object)
    return frame


def listing(numbers: Sequence[int], most: int = 12) -> str:
    """Sorted numbers as "0-2, 5, 8-9"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(parts if len(parts) <= most else [*parts[: most - 1], "...", parts[-1]]) or "none"
