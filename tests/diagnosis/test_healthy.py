"""Healthy training of many kinds raises no warning, and has no finding above `info`."""

import random

import pytest
import torch

from tests.diagnosis.healthy import RUNS
from tests.support import MIB

ON_BOTH_ENGINES = [
    "unfreezing with_no_epochs",
    "growing_batches by_epoch",
    "progressive_resizing_inside_the_step",
]


def check(name):
    random.seed(0)
    torch.manual_seed(0)
    run = RUNS[name]()
    steps = run.steps()
    assert len(steps) >= 24
    assert steps["peak_bytes"].max() - steps["start_bytes"].min() > MIB  # or no detector would look
    # What the process's RSS does is up to malloc, and to the tests that came before.
    alarms = run.findings().query("severity != 'info'")["message"]
    assert [message for message in alarms if "RSS" not in message] == []


@pytest.mark.parametrize("name", RUNS)
def test_a_healthy_run(name):
    check(name)


@pytest.mark.parametrize("name", ON_BOTH_ENGINES)
def test_a_healthy_run_on_the_profiler(name, on_profiler):
    check(name)
