"""The one-screen summary of a run."""

from typing import Any


def summary(run: Any) -> str:
    return f"{run.peak()}\nStored in {run.path}"
