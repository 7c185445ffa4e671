"""Reads a run's folder, also while it is written. A damaged file costs only its own rows."""

import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, TypeVar

import msgspec
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memcallbacks.errors import warn
from memcallbacks.events.model import Site
from memcallbacks.store.folders import Address, Folder, rank_name, read_manifest
from memcallbacks.store.last_op import LAST_OP, parse_last_op
from memcallbacks.store.notes import KINDS, Note, Opened, Status
from memcallbacks.store.run_data import RunData, empty, listing, of_step
from memcallbacks.store.schema import LOGS, conform, log_table
from memcallbacks.store.writer import NOTES, part_name

T = TypeVar("T")
_SILENCE_OF_THE_DEAD_S = 600  # a process on another host that has stored nothing for this long is gone
_PART = re.compile(r"([0-9]{9,})\.(parquet|jsonl)")
_OF_TRACES = ("step", "traced", "same_as_step")
_UNREADABLE = (OSError, ValueError, TypeError, OverflowError, pa.ArrowException)


class FolderData(RunData):
    """A run in a folder. `elsewhere` has the folders of the ranks that are not in this one."""

    path: Address
    _live: "FolderData | None" = None  # of a view

    def __init__(self, place: str | os.PathLike[str], elsewhere: Mapping[int, Folder] | None = None) -> None:
        self._folder, self._elsewhere = Folder(place), elsewhere or {}
        self.path = self._folder.address
        self.manifest = read_manifest(self._folder)
        self._damaged: set[str] = set()

    def view(self) -> "FolderData":
        view, homes = copy(self), self._elsewhere
        views = {home: home.view() for home in set(homes.values())}
        view._folder, view._elsewhere = self._folder.view(), {rank: views[homes[rank]] for rank in homes}
        view._live = self
        return view

    def status(self, rank: int) -> Status:
        status = super().status(rank)
        # Its process may have finished since a view read its notes.
        return self._live.status(rank) if self._live and status == "killed" else status

    def _home(self, rank: int) -> Folder:
        home = self._elsewhere.get(rank)
        return home if home and home.exists() else self._folder  # a staging folder goes once it is uploaded

    def _read(self, rank: int, name: str) -> bytes:
        return self._home(rank).read(f"{rank_name(rank)}/{name}")

    def ranks(self) -> list[int]:
        return sorted({*self._folder.ranks(), *self._elsewhere})

    def _parts(self, name: str, rank: int) -> list[tuple[int, str]]:
        """The number and kind of each of a table's files, in order. Of two with one number, the Parquet."""
        files = map(_PART.fullmatch, self._home(rank).names(f"{rank_name(rank)}/{name}"))
        return sorted({int(file[1]): file[2] for file in files if file}.items())

    def log(
        self, name: str, rank: int, columns: Sequence[str] | None = None, step: int | None = None
    ) -> pa.Table:
        if name != "steps" or (columns is not None and not {"traced", "same_as_step"} & set(columns)):
            return self._log(name, rank, columns, step)
        table = self._log(name, rank, columns and list(dict.fromkeys([*columns, *_OF_TRACES])), step)
        # The files decide: a step that turns out to be the highest gets its trace after its row.
        stored = pa.array(self.traced_steps(rank), pa.int64())
        is_stored, twin = pc.is_in(table["step"], stored), table["same_as_step"]
        self._report_lost(rank, table["step"].filter(pc.and_not(table["traced"], is_stored)).to_pylist())
        twin = pc.if_else(pc.and_not(pc.is_in(twin, stored), is_stored), twin, None)
        for column, known in (("traced", is_stored), ("same_as_step", twin)):
            table = table.set_column(table.column_names.index(column), column, known)
        return table if columns is None else table.select(list(columns))

    def _report_lost(self, rank: int, steps: list[int | None]) -> None:
        lost = {step for step in steps if step is not None}
        # A view's listing may be older than its rows.
        if lost and (lost := lost - set((self._live or self).traced_steps(rank))):
            self._report(rank, "ops", f"the file of step {listing(sorted(lost))} is missing")

    def _log(self, name: str, rank: int, columns: Sequence[str] | None, step: int | None) -> pa.Table:
        blank, parts = empty(name, columns), self._parts(name, rank)
        if lost := sorted(set(range(len(parts))) - dict(parts).keys()):
            self._report(rank, name, f"its file number {listing(lost)} is missing")
        tables = (of_step(self._part(name, rank, blank, *part), step) for part in parts)
        return pa.concat_tables([blank, *tables])

    def traced_steps(self, rank: int) -> list[int]:
        return [number for number, _ in self._parts("ops", rank)]

    def trace(self, name: str, rank: int, step: int) -> pa.Table:
        return self._part(name, rank, empty(name), step, "parquet")

    def _part(self, name: str, rank: int, blank: pa.Table, number: int, kind: str) -> pa.Table:
        packed, journal = part_name(name, number), part_name(name, number, "jsonl")
        try:
            if kind == "jsonl":
                with suppress(FileNotFoundError):  # it was packed just now
                    rows = self._rows(name, rank, journal, self._read(rank, journal))
                    return log_table(name, rows).select(blank.column_names)
            data = self._read(rank, packed)
            with pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True) as file:
                return conform(file.read(blank.column_names, use_threads=False), blank.schema)
        except _UNREADABLE as error:
            self._report(rank, packed, str(error))
            return blank

    def _rows(self, name: str, rank: int, file: str, data: bytes, first: int = 1) -> list[Any]:
        return list(self._lines(rank, file, data, first, partial(_parse_row, LOGS.get(name, dict))))

    def _notes(self, rank: int, data: bytes, first: int = 1) -> list[Note]:
        return list(filter(None, self._lines(rank, NOTES, data, first, _parse_note)))

    def _lines(
        self, rank: int, file: str, data: bytes, first: int, parse: Callable[[dict[str, Any]], T]
    ) -> Iterator[T]:
        """What `parse` makes of each good line, from a file's line `first` on. A null counts as left out."""
        for number, line in enumerate(data.splitlines(keepends=True), first):
            try:
                if line.strip():
                    fields = json.loads(line, **_NUMBERS)
                    yield parse({name: value for name, value in fields.items() if value is not None})
            except (AttributeError, ValueError, RecursionError, msgspec.ValidationError) as error:
                if line[-1:].isspace() or not line.startswith(b"{"):  # or else it is still being written
                    self._report(rank, file, f"line {number} cannot be read: {error}")

    def _report(self, rank: int, name: str, reason: str) -> None:
        path = f"{self._home(rank)}/{rank_name(rank)}/{name}"
        if path not in self._damaged:
            self._damaged.add(path)
            warn(f"{path} is damaged ({reason.strip()}). What cannot be read of it is left out.")

    def notes(self, rank: int) -> list[Note]:
        with suppress(OSError):
            return self._notes(rank, self._read(rank, NOTES))
        return []

    def last_op(self, rank: int) -> Site:
        with suppress(OSError):
            return parse_last_op(self._read(rank, LAST_OP))
        return Site()

    def _last(self, rank: int, column: str) -> float | None:
        """The highest value of a column of `steps` that only grows."""
        blank = empty("steps", [column])
        parts = (self._part("steps", rank, blank, *part) for part in self._parts("steps", rank)[::-1])
        return next((pc.max(part[column]).as_py() for part in parts if len(part)), None)

    def next_numbers(self, ranks: Iterable[int]) -> tuple[int, int]:
        """The fit and the step that follow all that these ranks have stored."""
        fits, steps = [-1.0], [-1.0]
        for rank in ranks:
            fits += [fit for fit in [self._last(rank, "fit")] if fit is not None]
            steps += [n for n in (self._last(rank, "step"), *self.traced_steps(rank)) if n is not None]
        return int(max(fits)) + 1, int(max(steps)) + 1

    def _is_alive(self, rank: int, opened: Opened) -> bool:
        with suppress(psutil.Error, OSError, OverflowError, ValueError):
            if opened.host != socket.gethostname():
                heard = max(opened.time_s, self._last(rank, "time_s") or 0)
                return bool(time.time() - heard < _SILENCE_OF_THE_DEAD_S)
            process = psutil.Process(opened.pid)
            same = abs(process.create_time() - opened.pid_since) < 2
            return bool(same and process.status() != psutil.STATUS_ZOMBIE)
        return False

    def _files(self, rank: int) -> Iterator[tuple[str, bytes]]:
        """A rank's files as they are, so that a copy needs little memory and keeps what we do not know."""
        for name in self._home(rank).files(rank_name(rank)):
            if name != LAST_OP and not name.endswith(".partial"):
                try:
                    yield name, self._read(rank, name)
                except FileNotFoundError:  # it was packed just now
                    packed = name.removesuffix(".jsonl") + ".parquet"
                    yield packed, self._read(rank, packed)
        with suppress(OSError):  # it may be a link to another machine's memory
            yield LAST_OP, self._read(rank, LAST_OP)


def _parse_row(row_type: type, fields: dict[str, Any]) -> Any:
    if not {"device", "global_rank"} <= fields.keys():
        raise ValueError("it has no device or no rank")
    return msgspec.convert(fields, row_type)


def _parse_note(fields: dict[str, Any]) -> Note | None:
    kind = KINDS.get(str(fields.get("kind")))
    return kind and msgspec.convert(fields, kind)


def _parse_number(text: str) -> int | float:
    """A number that a column can hold. pandas writes whole ones with a point."""
    number = int(text) if text.isdecimal() else float(text)
    if not abs(number) < 2**63:
        raise ValueError(f"{text[:40]} is out of range")
    return int(number) if number == int(number) else number


_NUMBERS: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), _parse_number)
