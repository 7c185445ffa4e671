"""What the processes of one `memcallbacks run` share: its options, and a folder for word from each other."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

JOB, PYTHON = "MEMCALLBACKS_JOB", "MEMCALLBACKS_JOB_PYTHON"


class Job(NamedTuple):
    """A script with all the processes that it starts. `root` is the folder in which it began."""

    root: str
    scratch: str
    steps: int | None = None
    dirpath: str | None = None
    is_simulated: bool = False

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("site")), base.get("PYTHONPATH")]))
        return {**base, JOB: json.dumps(self), PYTHON: sys.prefix, "PYTHONPATH": path}

    def post(self, topic: str, text: str) -> None:
        """Leave word for the other processes. The folder is made only now, as a killed job would leave it."""
        with suppress(OSError):
            os.makedirs(self.scratch, 0o700, exist_ok=True)
            with Path(self.scratch, topic).open("a") as file:
                file.write(json.dumps(text) + "\n")

    def posted(self, topic: str) -> list[str]:
        file = Path(self.scratch, topic)
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def python_command(script: list[str]) -> list[str]:
    """The command that runs a script, with the flags that this interpreter got, as torchrun's `-u`."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags += ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [sys.executable, *(flag for flag in flags if flag not in ("-E", "-I")), *script]  # they hide us
