"""The package's errors, and the one way that it warns."""

import sys
import warnings
from typing import Any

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
        warnings.warn_explicit(
            f"memcallbacks: {message}", MemcallbacksWarning, __package__, 0, registry=_shown
        )
    except MemcallbacksWarning as warning:
        print(warning, file=sys.stderr)
