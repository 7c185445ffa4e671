"""What tests in several files share."""

import gc
import os
import re
import subprocess
import sys
import textwrap
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

from memcallbacks import MemcallbacksWarning
from memcallbacks.capture.profiler.recordings import TRACER_CRASHES
from memcallbacks.capture.tensors import scan
from memcallbacks.watchers import variables

ROOT = Path(__file__).parents[1]
MIB = 2**20
HAS_CPU_FSDP2 = hasattr(torch.cpu.Stream, "record_event")
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # fastai 2.8.12 cannot be imported without it
ALL_LIBRARY_GLOBALS = variables.library_globals


def is_expected_here(warning):
    return TRACER_CRASHES and "its tracer crashes" in warning


def hide_heap():
    """Leave all that exists now, the imported libraries above all, out of this process's scans."""
    gc.collect()
    gc.freeze()
    scan._heap = lambda: scan.listed_objects().tolist()  # even counting the frozen objects is slow


def hide_libraries(set_attribute=setattr):
    """Leave the libraries imported so far out of the search for holders, in which they take two seconds."""
    hidden = set(sys.modules)
    set_attribute(
        variables,
        "library_globals",
        lambda: (each for each in ALL_LIBRARY_GLOBALS() if each[0] not in hidden),
    )


@contextmanager
def no_warning_of_ours():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MemcallbacksWarning)
        yield
    ours = [str(each.message) for each in caught if each.category is MemcallbacksWarning]
    ours = [text for text in ours if not is_expected_here(text)]
    assert not ours, f"unexpected warnings: {ours}"
    for other in caught:
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)


def assert_warned(output, pattern=None):
    """A process printed our warnings that match the pattern, and no others."""
    ours = re.findall(r"(?:: |^)memcallbacks: (?!error: )(.+)", output, re.MULTILINE)
    others = (text for text in ours if not (pattern and re.search(pattern, text)))
    assert [text for text in others if not is_expected_here(text)] == []
    assert ours or not pattern, f"no warning matches {pattern!r}"


def run_python(code, *arguments, check=True, env=None, timeout=240, warns=None):
    """Run code as `script.py` in a process of its own, in the current folder. It can import `tests`."""
    script = Path("script.py")
    script.write_text(textwrap.dedent(code))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    result = subprocess.run(
        [sys.executable, str(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    assert_warned(result.stderr, warns)
    return result
