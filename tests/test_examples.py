"""Every example runs as a user would run it."""

import re

import lightning
import pytest
from packaging.version import Version
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import ROOT, run_python

# What each example is there to show. A figure follows from its shapes, or is one that it predicted itself.
PRINTS = {
    "budget_fastai": r"for 48.0 MiB .* Recomputes: ",
    "budget_lightning": r"fits as it is.* for 32.0 MiB .* a new plan.* Peak: (([12]\d|3[01])\.\d|32\.0) MiB",
    "distributed_fsdp": r"MiB at the peak .* communication .*Peak: [\d.]+ MiB on cpu of rank",
    "fastai_digits": r"cpu_peaked_mib peak_mib .* Left behind by the first step: .*optimizer [\d.]+ MiB",
    "leak": r"`self.features` gains one 256.0 KiB tensor a step.* 15.0 MiB.*`total_loss`.* of 60 steps",
    "lightning_digits": r"Peak: [\d.]+ MiB on cpu .* Top operators .* Validation accuracy: 9",
    "out_of_memory": rf"module 'spread' asked for {(32768 * 256) ** 2 * 4:,} bytes.* activation: .* \(-",
    "plan_dense3d": r"aten::cat holds .* for 11.0 MiB .* With the plan: Peak: (\d\.\d|10\.\d|11\.0) MiB",
    "plan_sizes": r"should peak at ([\d.]+ MiB)\. Peak: \1 .* stage 1",
    "transformers_llama": r"Peak: 68\.\d MiB .* in aten::cat .* or 8\.\d MiB with only the tokens kept",
    "watch": r"Waiting .*`samples` .* 256.0 KiB tensor a step.* The job has finished\. .* finished 199",
}


def headings(text):
    return [line.split() for line in re.findall(r"^(?:Epoch|At the peak|Top operators)  .*", text, re.M)]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_without_profiler_noise(example):
    result = run_python(example.read_text(), warns="leaking" if example.stem == "leak" else None)
    assert re.search(PRINTS[example.stem], " ".join(result.stdout.split())), result.stdout
    assert ".cpp:" not in result.stderr
    if example.name == "lightning_digits.py":
        assert result.stderr == "" or Version(lightning.__version__) < Version("2.4")  # which talks more
        assert "Stored in lightning_logs" in result.stdout
        assert headings(result.stdout) == headings((ROOT / "README.md").read_text()) != []
        events = EventAccumulator("lightning_logs/version_0").Reload()
        assert len(events.Scalars("memory/train/peak_mib")) > 10
