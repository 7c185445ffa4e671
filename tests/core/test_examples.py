"""Every example runs as a user would run it."""

import lightning
import pytest
from packaging.version import Version
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import ROOT, run_python


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_without_profiler_noise(example):
    result = run_python(example.read_text())
    assert "iB" in result.stdout
    assert ".cpp:" not in result.stderr
    if example.name == "lightning_digits.py":
        assert result.stderr == "" or Version(lightning.__version__) < Version("2.4")  # which talks more
        assert "Stored in lightning_logs" in result.stdout
        assert (
            len(EventAccumulator("lightning_logs/version_0").Reload().Scalars("memory/train/peak_mib")) > 10
        )
