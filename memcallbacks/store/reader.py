"""Reads a run's folder, also while it is written. A damaged file costs only its own rows."""

import json
import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from memcallbacks.errors import warn
from memcallbacks.store.folders import rank_folder, read_manifest
from memcallbacks.store.records import Records, empty
from memcallbacks.store.schema import Row, conform
from memcallbacks.store.writer import NOTES, part_path

_SILENCE_OF_THE_DEAD_S = 600  # a process on another host that has written nothing for this long is gone


class FolderRecords(Records):
    path: Path

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.manifest = read_manifest(folder)
        self._damaged: set[Path] = set()

    def ranks(self) -> list[int]:
        names = (re.fullmatch(r"rank(0|[1-9]\d*)", path.name) for path in self.path.glob("rank*"))
        return sorted(int(name[1]) for name in names if name)

    def _numbers(self, name: str, rank: int) -> list[int]:
        files = (rank_folder(self.path, rank) / name).glob("*.*")
        return sorted(
            {int(file.stem) for file in files if re.fullmatch(r"\d{9,}\.(parquet|jsonl)", file.name)}
        )

    def log(self, name: str, rank: int, columns: Sequence[str] | None = None) -> pa.Table:
        blank, folder = empty(name, columns), rank_folder(self.path, rank)
        parts = [self._part(part_path(folder, name, number), blank) for number in self._numbers(name, rank)]
        return pa.concat_tables([blank, *parts])

    def traced_steps(self, rank: int) -> list[int]:
        return self._numbers("ops", rank)

    def trace(self, name: str, rank: int, step: int) -> pa.Table:
        return self._part(part_path(rank_folder(self.path, rank), name, step), empty(name))

    def _part(self, path: Path, blank: pa.Table) -> pa.Table:
        try:
            if not path.exists():
                path = path.with_suffix(".jsonl")
                try:
                    return pa.Table.from_pylist(self._lines(path), schema=blank.schema)
                except FileNotFoundError:  # it was packed just now
                    path = path.with_suffix(".parquet")
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                return conform(file.read(blank.column_names, use_threads=False), blank.schema)
        except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
            self._report(path, str(error))
            return blank

    def _lines(self, path: Path) -> list[Row]:
        lines, rows = path.read_bytes().split(b"\n"), []
        for number, line in enumerate(lines, 1):
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(line)
            if isinstance(row, dict):
                rows.append(row)
            elif line.strip() and number < len(lines):  # the last line may be in the making
                self._report(path, f"line {number} is not a JSON object")
        return rows

    def _report(self, path: Path, reason: str) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            warn(f"{path} is damaged ({reason.strip()}). What cannot be read of it is left out.")

    def notes(self, rank: int) -> list[Row]:
        try:
            return [note for note in self._lines(rank_folder(self.path, rank) / NOTES) if "kind" in note]
        except OSError:
            return []

    def status(self, rank: int) -> str:
        marks = [note for note in self.notes(rank) if note["kind"] in ("opened", "closed")]
        if not marks or marks[-1]["kind"] == "closed":
            return str(marks[-1].get("status", "finished")) if marks else "finished"
        return "running" if self._is_alive(rank, marks[-1]) else "killed"

    def _is_alive(self, rank: int, opened: Row) -> bool:
        with suppress(psutil.Error, OSError, KeyError, TypeError, ValueError):
            if opened["host"] != socket.gethostname():
                written = max(path.stat().st_mtime for path in rank_folder(self.path, rank).rglob("*.jsonl"))
                return time.time() - written < _SILENCE_OF_THE_DEAD_S
            process = psutil.Process(opened["pid"])
            same = abs(process.create_time() - opened["pid_since"]) < 2
            return bool(same and process.status() != psutil.STATUS_ZOMBIE)
        return False
