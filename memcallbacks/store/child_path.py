"""Lets a spawned or forked process tell its parent where it put the run: frameworks send no callback back."""

import json
import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from memcallbacks.store.folders import written_whole


class ChildRunPath:
    """A private temporary file. It exists only once a child has written it, and goes with its creator."""

    def __init__(self, state: tuple[int, str] | None = None) -> None:
        if state and _descends_from(state[0]):
            self._creator, self._path = state[0], Path(state[1])
        else:  # a copy in the same process, or one loaded from a file, has runs of its own
            self._creator = os.getpid()
            self._path = Path(tempfile.gettempdir(), f"memcallbacks-{uuid.uuid4().hex}.json")
            weakref.finalize(self, _remove, self._path, self._creator)

    def state(self) -> tuple[int, str]:
        return self._creator, str(self._path)

    def leave(self, message: dict[str, Any]) -> None:
        if self._path.exists() or _descends_from(self._creator):
            with suppress(OSError), written_whole(self._path) as partial:
                partial.touch(0o600)
                partial.write_text(json.dumps([os.getpid(), message]), "utf-8")

    def collect(self) -> dict[str, Any] | None:
        """The last message. A child hears only from earlier children, not from the ranks beside it."""
        try:
            sender, message = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None
        return message if os.getpid() == self._creator or not psutil.pid_exists(sender) else None


def _descends_from(pid: int) -> bool:
    with suppress(psutil.Error):
        return pid != os.getpid() and any(parent.pid == pid for parent in psutil.Process().parents())
    return False


def _remove(path: Path, creator: int) -> None:
    if os.getpid() == creator:  # a forked child inherits this finalizer
        with suppress(OSError):
            path.unlink()
