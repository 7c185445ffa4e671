"""The `memcallbacks` command. Nothing heavy is imported until the arguments are known to be good."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from memcallbacks.cli.arguments import parse
from memcallbacks.errors import MemcallbacksError
from memcallbacks.terminal import printable

BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if `check` failed or a script does not fit, or 2 for bad input."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments = parse(argv)
            if arguments.command == "run":
                from memcallbacks.cli.run import run as command
            else:
                from memcallbacks.cli.commands import COMMANDS

                command = COMMANDS[arguments.command]
            status = command(arguments)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`; Python would try the pipe again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (MemcallbacksError, OSError) as error:
        _say("error", error)
    except Exception as error:  # Python's own status for it would be 1, which CI reads as a failed check
        if sys.flags.dev_mode:
            raise
        _say("error", f"{error!r}. The input may be damaged; `python -X dev -m memcallbacks` shows where.")
    return BAD_INPUT


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", str(message).removeprefix("memcallbacks: "))


def _say(severity: str, message: object) -> None:
    print(f"memcallbacks: {severity}: {printable(message)}", file=sys.stderr)
