"""Writes one rank's files as the run goes.

A row reaches the operating system at once, as a line of JSON, so a killed process loses nothing. Every so
often the lines are packed into a Parquet file of the same name, which is a tenth of the size.
"""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import FileIO
from mmap import mmap
from pathlib import Path

import msgspec
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from memcallbacks.errors import warn
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.folders import rank_name, written_whole
from memcallbacks.store.last_op import open_last_op, remove_last_op
from memcallbacks.store.notes import STORE, Closed, Message, Note, Opened, Status
from memcallbacks.store.schema import LOGS, Row, StepRow, log_table, trace_tables

NOTES = "notes.jsonl"
ROWS_PER_PART = 1000


def part_name(table: str, number: int, kind: str = "parquet") -> str:
    return f"{table}/{number:09d}.{kind}"


def encode_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=False,  # with zstd it makes the files larger, and takes half the time
        write_statistics=False,
        write_page_checksum=True,  # it turns silent damage into an error that the reader can report
    )
    return bytes(sink.getvalue())


def encode_note(note: Note) -> bytes:
    # Unlike msgspec, json takes the lone surrogates that a path may hold.
    fields = {"kind": note.kind, **vars(note), "time_s": time.time()}
    return json.dumps(fields, separators=(",", ":")).encode()


def _write_parquet(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with written_whole(path) as partial:
        partial.write_bytes(encode_parquet(table))


def _write_line(file: FileIO, line: bytes) -> None:
    if file.write(line + b"\n") <= len(line):
        raise OSError(f"a write to {file.name} was cut short")


class _Log:
    """One table that grows row by row. `rank_path` gives the rank's folder, and raises if that is gone."""

    def __init__(self, rank_path: Callable[[], Path], name: str) -> None:
        self._rank_path, self._name = rank_path, name
        earlier = [int(path.stem) for path in (rank_path() / name).glob("*.*") if path.stem.isdecimal()]
        self._number = max(earlier, default=-1) + 1
        self._rows: list[Row] = []
        self._journal: FileIO | None = None

    def append(self, row: Row) -> None:
        if self._journal is None:
            path = self._rank_path() / part_name(self._name, self._number, "jsonl")
            path.parent.mkdir(exist_ok=True)
            self._journal = FileIO(path, "a")
        _write_line(self._journal, msgspec.json.encode(row))  # json would be a tenth of a step's cost
        self._rows.append(row)
        if len(self._rows) >= ROWS_PER_PART:
            self.pack()

    def pack(self) -> None:
        if self._journal is None:
            return
        path, rows = self._rank_path() / part_name(self._name, self._number), self._rows
        self.close()
        _write_parquet(log_table(self._name, rows), path)
        with suppress(PermissionError):  # on Windows, while a reader has it open; readers prefer the Parquet
            path.with_suffix(".jsonl").unlink()

    def close(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            self._rows, self._number = [], self._number + 1
            journal.close()


class Writer:
    """Writes one rank's rows, traces and notes. After a failure of the disk it warns, and stores no rows."""

    def __init__(self, folder: Path, rank: int, opened: Opened) -> None:
        self.path = folder / rank_name(rank)
        self._logs: dict[str, _Log] = {}
        self._notes: FileIO | None = None
        self._failure: str | None = None
        self._checked_at = time.monotonic()
        log_table("steps", [{"step": 0}])  # Arrow's first use imports modules: not in the middle of training
        with self._guarded():
            self.path.mkdir(exist_ok=True)
            self._notes = FileIO(self.path / NOTES, "a")
            if self._notes.tell():
                self._notes.write(b"\n")  # a killed process may have left half a line
            self._logs = {name: _Log(self._own_path, name) for name in LOGS}
        me = psutil.Process()
        self.note(replace(opened, host=socket.gethostname(), pid=me.pid, pid_since=me.create_time()))

    def _own_path(self) -> Path:
        """The rank's folder, or an error if it was deleted or replaced, which an open file would not show."""
        there = (self.path / NOTES).stat()
        if not (self._notes and os.path.samestat(there, os.fstat(self._notes.fileno()))):
            raise OSError("it was replaced")
        return self.path

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self._close_logs()
        if self._failure is None:
            self._failure = (
                f"cannot write to {self.path} ({error}). Training and metrics go on, but later steps are "
                "not stored. Free some space or choose another `dirpath`."
            )
            warn(self._failure)

    def append(self, table: str, rows: Sequence[Row]) -> None:
        if not self._logs:
            return
        try:  # as `_guarded`, which costs more than it should on every step
            if (now := time.monotonic()) > self._checked_at + 1:
                self._checked_at = now
                self._own_path()
            for row in rows:
                self._logs[table].append(row)
        except OSError as error:
            self._fail(error)

    def add_trace(self, decoded: Decoded, step: StepRow) -> None:
        if not self._logs:
            return
        with self._guarded():
            # The ops go last: their file is what marks a step as traced.
            for name, table in reversed(trace_tables(decoded, step).items()):
                _write_parquet(table, self._own_path() / part_name(name, step["step"]))

    def note(self, note: Note) -> None:
        if self._notes:
            with self._guarded():
                _write_line(self._notes, encode_note(note))

    def open_last_op(self) -> mmap | None:
        """The mapped file that is to name the last op, until `close`. A run can do without it."""
        with suppress(OSError):
            return open_last_op(self._own_path())
        return None

    def end_epoch(self) -> None:
        """Make the run so far safe, wherever it is kept."""

    def close(self, status: Status) -> None:
        with suppress(OSError):
            remove_last_op(self._own_path())
        with self._guarded():
            for log in self._logs.values():
                log.pack()
        self._close_logs()
        if self._notes:
            with self._guarded(), self._notes:
                if self._failure:  # there may be room again
                    self._notes.write(b"\n")
                    self.note(Message(topic=STORE, message=self._failure))
                self.note(Closed(status="stopped" if self._failure and status == "finished" else status))
            self._notes = None

    def _close_logs(self) -> None:
        logs, self._logs = self._logs, {}
        for log in logs.values():
            with suppress(OSError):
                log.close()
