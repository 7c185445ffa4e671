import os
from pathlib import Path

import pytest

from tests.support import ROOT, run_python

FASTAI_1 = ROOT / ".fastai1"


def test_the_real_fastai_1():
    if not (FASTAI_1 / "fastai").is_dir():
        outcome = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        outcome(f"fastai 1 is not in {FASTAI_1}; `make test` installs it there")
    result = run_python(
        "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))",
        Path(__file__).with_name("fastai1_cases.py"),
        "-q",
        "-p",
        "no:cacheprovider",
        "--basetemp=cases",
        env={"PYTHONPATH": os.pathsep.join([str(FASTAI_1), str(ROOT)])},
    )
    assert " passed" in result.stdout
    assert " skipped" not in result.stdout
