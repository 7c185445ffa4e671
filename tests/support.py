"""What tests in several files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
MIB = 2**20
HAS_CPU_FSDP2 = hasattr(torch.cpu.Stream, "record_event")
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # fastai 2.8.12 cannot be imported without it


def run_python(code, *arguments, check=True, env=None, timeout=240):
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
    return result
