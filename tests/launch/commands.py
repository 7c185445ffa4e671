import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support import ROOT, assert_warned

RUN = [sys.executable, "-m", "memcallbacks", "run"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone"]


def write(code, name="train.py"):
    Path(name).write_text(textwrap.dedent(code))


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def execute(*command, status=0, warns=None, **variables):
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=300, env=environment(**variables)
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    assert_warned(result.stderr.replace("memcallbacks: simulating", ""), warns)
    return result


def run(*arguments, **options):
    return execute(*RUN, *arguments, **options)
