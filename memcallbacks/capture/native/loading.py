"""Loads the recorder if it can run here. A wrong guess at a layout would crash, so a child tries first."""

import hashlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from memcallbacks.capture.native import build
from memcallbacks.errors import UsageError
from memcallbacks.options import MEMORY_VARIABLE
from memcallbacks.units import GIB, MIB, parse_size

# The suite passes on each of these, so they need no trial in a child.
TESTED = {((3, 10), "2.6.0"), ((3, 11), "2.14.1"), ((3, 13), "2.16.0")}

_TRIAL = "from memcallbacks.capture.native.self_test import main; main()"
_TRIAL_S = 300  # importing torch from a network's disk can take minutes
_lock = threading.Lock()


def memory_limit() -> int:
    """How many bytes the recorder may take."""
    text = os.environ.get(MEMORY_VARIABLE) or "64MiB"
    with suppress(UsageError):
        if MIB <= (size := parse_size(text)) <= 64 * GIB:
            return size
    raise UsageError(
        f"{MEMORY_VARIABLE}={text!r} is not valid. Set a size from 1MiB to 64GiB, such as 256MiB."
    )


def problem() -> str | None:
    """Why the recorder cannot run here. None means that it is loaded, and has passed its self-test."""
    with _lock:
        return _load()


@cache
def _load() -> str | None:
    if not (build.HOME / build.LIBRARY).exists():
        with suppress(OSError):
            reason = (build.HOME / build.FAILURE).read_text(encoding="utf-8")
            return f"The recorder was left out when memcallbacks was installed. {reason}"
        return "The recorder has not been compiled for this Python. Install memcallbacks with pip."
    if torch.version.hip or getattr(torch._C, "_has_xpu", False):
        return "The recorder knows the CPU and CUDA, and this torch is built for another accelerator."
    is_tested = (
        sys.version_info[:2],
        torch.__version__.partition("+")[0],
    ) in TESTED and not torch.version.debug
    failure = None if is_tested else _cached_trial()
    if failure is None:
        try:
            from memcallbacks.capture.native import self_test

            with ThreadPoolExecutor(1) as pool:  # a new thread has none of the user's modes
                pool.submit(self_test.check).result()
        except Exception as error:
            failure = repr(error)
    return failure and f"The recorder failed its self-test with torch {torch.__version__} ({failure})."


def _cached_trial() -> str | None:
    """What went wrong in a child, which each build of the recorder, torch and Python needs only once."""
    files = (build.HOME / build.LIBRARY, Path(torch._C.__file__))
    facts = [
        sys.version,
        torch.__version__,
        torch.version.git_version,
        *((f, f.stat().st_mtime) for f in files),
    ]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    verdict = Path(home, "memcallbacks", "recorder", hashlib.sha256(repr(facts).encode()).hexdigest()[:32])
    with suppress(OSError, ValueError):
        if text := verdict.read_text(encoding="utf-8"):  # another rank may be writing it just now
            return None if text == "passed" else text
    try:
        failure = _trial()
    except (OSError, subprocess.SubprocessError) as error:  # no verdict: the next process tries again
        return f"it could not be run: {error}"
    with suppress(OSError):
        verdict.parent.mkdir(parents=True, exist_ok=True)
        verdict.write_text(failure or "passed", encoding="utf-8")
    return failure


def _trial() -> str | None:
    if getattr(sys, "frozen", False) or not sys.executable:  # it would start the user's program again
        raise OSError("there is no Python to run it with")
    path = os.pathsep.join(map(str, [build.HOME.parents[2], *sys.path]))
    done = subprocess.run(
        [sys.executable, "-c", _TRIAL],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TRIAL_S,
        env={**os.environ, "PYTHONPATH": path},
    )
    if -done.returncode in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        raise subprocess.SubprocessError(f"it was stopped by signal {-done.returncode}")
    if done.returncode < 0:
        return f"it crashed with signal {-done.returncode}"
    return (done.stderr.strip().rpartition("\n")[2] or "it failed") if done.returncode else None
