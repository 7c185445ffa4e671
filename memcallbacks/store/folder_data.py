"""Reads a run's folder, also while it is written. A damaged file costs only its own rows."""

import json
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memcallbacks.errors import warn
from memcallbacks.store.folders import Address, Folder, rank_name, read_manifest
from memcallbacks.store.run_data import Records, empty, listing
from memcallbacks.store.schema import SCHEMAS, Row, conform, log_table
from memcallbacks.store.writer import NOTES, part_name

_SILENCE_OF_THE_DEAD_S = 600  # a process on another host that has stored nothing for this long is gone
_PART = re.compile(r"([0-9]{9,})\.(parquet|jsonl)")
_NUMBER_IN_A_NOTE = re.compile(r"fit|start|step|world_size|\w+_(bytes|left|s|step)")
_JSON_TYPES = {pa.int64(): (int,), pa.float64(): (int, float), pa.bool_(): (bool,), pa.string(): (str,)}
_UNREADABLE = (OSError, ValueError, TypeError, OverflowError, pa.ArrowException)


class FolderRecords(Records):
    """`elsewhere` has the folders of the ranks that are not in this one."""

    path: Address

    def __init__(self, place: str | os.PathLike[str], elsewhere: Mapping[int, Folder] | None = None) -> None:
        self._folder, self._elsewhere = Folder(place), elsewhere or {}
        self.path = self._folder.address
        self.manifest = read_manifest(self._folder)
        self._damaged: set[str] = set()

    def _home(self, rank: int) -> Folder:
        home = self._elsewhere.get(rank)
        return home if home and home.exists() else self._folder  # a staging folder goes once it is uploaded

    def _read(self, rank: int, name: str) -> bytes:
        return self._home(rank).read(f"{rank_name(rank)}/{name}")

    def ranks(self) -> list[int]:
        return sorted({*self._folder.ranks(), *self._elsewhere})

    def _numbers(self, name: str, rank: int) -> list[int]:
        files = map(_PART.fullmatch, self._home(rank).names(f"{rank_name(rank)}/{name}"))
        return sorted({int(file[1]) for file in files if file})

    def log(self, name: str, rank: int, columns: Sequence[str] | None = None) -> pa.Table:
        blank, numbers = empty(name, columns), self._numbers(name, rank)
        if lost := sorted(set(range(len(numbers))) - set(numbers)):
            self._report(rank, name, f"its file number {listing(lost)} is missing")
        return pa.concat_tables([blank, *(self._part(name, rank, number, blank) for number in numbers)])

    def traced_steps(self, rank: int) -> list[int]:
        return self._numbers("ops", rank)

    def trace(self, name: str, rank: int, step: int) -> pa.Table:
        return self._part(name, rank, step, empty(name))

    def _part(self, name: str, rank: int, number: int, blank: pa.Table) -> pa.Table:
        packed, journal = part_name(name, number), part_name(name, number, "jsonl")
        try:
            try:
                data = self._read(rank, packed)
            except FileNotFoundError:
                with suppress(FileNotFoundError):  # it was packed just now
                    return self._journal(name, rank, journal).select(blank.column_names)
                data = self._read(rank, packed)
            with pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True) as file:
                return conform(file.read(blank.column_names, use_threads=False), blank.schema)
        except _UNREADABLE as error:
            self._report(rank, packed, str(error))
            return blank

    def _journal(self, name: str, rank: int, file: str) -> pa.Table:
        types, rows = {field.name: _JSON_TYPES[field.type] for field in SCHEMAS[name]}, []
        for number, row in self._lines(rank, file):
            if row.get("device") is None or row.get("global_rank") is None:
                self._report(rank, file, f"line {number} is not a row of {name}")
            elif wrong := [key for key, value in row.items() if key in types and not _is(value, types[key])]:
                self._report(rank, file, f"line {number} has {row[wrong[0]]!r} for {wrong[0]}")
            else:
                rows.append(row)
        return log_table(name, rows)

    def _lines(self, rank: int, file: str) -> Iterator[tuple[int, Row]]:
        data = self._read(rank, file)
        lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), errors="replace"))
        for number, line in enumerate(lines, 1):
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(line)
            if isinstance(row, dict):
                yield number, row
            # The last line may be in the making.
            elif line.strip() and (number < len(lines) or not line.startswith("{")):
                self._report(rank, file, f"line {number} is not a JSON object")

    def _report(self, rank: int, name: str, reason: str) -> None:
        path = f"{self._home(rank)}/{rank_name(rank)}/{name}"
        if path not in self._damaged:
            self._damaged.add(path)
            warn(f"{path} is damaged ({reason.strip()}). What cannot be read of it is left out.")

    def notes(self, rank: int) -> list[Row]:
        notes = []
        with suppress(OSError):
            for number, note in self._lines(rank, NOTES):
                numbers = filter(_NUMBER_IN_A_NOTE.fullmatch, note)
                if wrong := [key for key in numbers if not isinstance(note[key], int | float | None)]:
                    self._report(rank, NOTES, f"line {number} has {note[wrong[0]]!r} for {wrong[0]}")
                elif "kind" in note:
                    notes.append(note)
        return notes

    def _last(self, rank: int, column: str) -> float | None:
        """The highest value of a column of `steps` that only grows."""
        blank = empty("steps", [column])
        parts = (self._part("steps", rank, number, blank) for number in self._numbers("steps", rank)[::-1])
        return next((pc.max(part[column]).as_py() for part in parts if len(part)), None)

    def next_numbers(self, ranks: Iterable[int]) -> tuple[int, int]:
        """The fit and the step that follow all that these ranks have stored."""
        fits, steps = [-1.0], [-1.0]
        for rank in ranks:
            fits += [fit for fit in [self._last(rank, "fit")] if fit is not None]
            steps += [
                step for step in (self._last(rank, "step"), *self.traced_steps(rank)) if step is not None
            ]
        return int(max(fits)) + 1, int(max(steps)) + 1

    def status(self, rank: int) -> str:
        notes = self.notes(rank)
        marks = [note for note in notes if note["kind"] in ("opened", "closed")]
        if marks and marks[-1]["kind"] == "opened":
            return "running" if self._is_alive(rank, marks[-1]) else "killed"
        status = str(marks[-1].get("status", "finished")) if marks else "finished"
        # No later fit makes up for steps that were lost. Release 0.1.0 told of those only in a message.
        has_gap = any(
            note.get("status") == "stopped" or note.get("topic") in ("fault", "store") for note in notes
        )
        return "stopped" if has_gap and status == "finished" else status

    def _is_alive(self, rank: int, opened: Row) -> bool:
        with suppress(psutil.Error, OSError, KeyError, TypeError, ValueError):
            if opened["host"] != socket.gethostname():
                heard = max(opened["time_s"], self._last(rank, "time_s") or 0)
                return bool(time.time() - heard < _SILENCE_OF_THE_DEAD_S)
            process = psutil.Process(opened["pid"])
            same = abs(process.create_time() - opened["pid_since"]) < 2
            return bool(same and process.status() != psutil.STATUS_ZOMBIE)
        return False

    def _files(self, rank: int) -> Iterator[tuple[str, bytes]]:
        """As they are, so that a copy needs no memory for whole tables and keeps unknown columns."""
        for name in self._home(rank).files(rank_name(rank)):
            if name != NOTES and not name.endswith(".partial"):
                try:
                    yield name, self._read(rank, name)
                except FileNotFoundError:  # it was packed just now
                    packed = name.removesuffix(".jsonl") + ".parquet"
                    yield packed, self._read(rank, packed)


def _is(value: Any, kinds: tuple[type, ...]) -> bool:
    """Arrow would cut 1.5 down to 1 in silence, and refuse a whole file for one number that is too large."""
    if type(value) in (int, float) and int in kinds:
        return abs(value) <= 2**53 and (float in kinds or value == int(value))
    return value is None or type(value) in kinds
