"""The package's errors, and the one way that it warns."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

WarnOnce = Callable[[str, str], None]  # given a topic and a message, it warns the first time
_shown: dict[Any, Any] = {}


class MemcallbacksError(Exception):
    """Base of every error that this package raises on purpose."""


class UsageError(MemcallbacksError, ValueError):
    """An argument is wrong, or asks for something that the run does not hold."""


class FormatError(MemcallbacksError, ValueError):
    """A file or folder is not something that we can read."""


class MemcallbacksWarning(UserWarning):
    """Something could not be measured or stored, or needs attention. Training goes on."""


def warn(message: str) -> None:
    """Warn without ever raising: under `-W error` a warning would end the user's training."""
    try:
        # No line of ours or of the user's is at fault, so none is quoted.
        text = f"memcallbacks: {message}"
        warnings.warn_explicit(text, MemcallbacksWarning, __package__, 0, registry=_shown)
    except MemcallbacksWarning as warning:
        print(warning, file=sys.stderr)


def check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{option}={value!r} is not one of {', '.join(map(repr, choices))}.")


class PlanError(UsageError):
    """A plan cannot be made for this model, or does not fit it."""


class BudgetError(PlanError):
    """Nothing meets the budget. `lowest_peak_bytes` is the lowest budget that can be met, if known."""

    def __init__(self, message: str, lowest_peak_bytes: int | None = None) -> None:
        super().__init__(message)
        self.lowest_peak_bytes = lowest_peak_bytes


class RecomputeError(MemcallbacksError, RuntimeError):
    """Recomputing would give other values than the forward pass did, so the step is stopped."""
