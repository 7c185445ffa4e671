"""Every question about "the highest traced step" gets the same one."""

import json

import pytest

import memcallbacks
from memcallbacks.cli import main


@pytest.mark.parametrize(("scales", "step"), [({5: 2}, 5), ({2: 2, 5: 2}, 2), ({}, 0)])
def test_the_highest_and_of_equal_ones_the_earliest(made, capsys, scales, step):
    run = made(traced=(0, 2, 5), scales=scales, ranks=2)
    assert (run.peak().global_rank, run.peak().step) == (1, step)
    main(["summary", "run", "--json"])
    facts = json.loads(capsys.readouterr().out)
    for name in ("top_ops", "modules", "breakdown"):
        assert {(row["global_rank"], row["step"]) for row in facts[name]} == {(1, step)}
    for table in (run.top_ops(), run.modules(), run.tensors(), run.breakdown(), run.streams()):
        assert set(zip(table.global_rank, table.step, strict=True)) == {(1, step)}
    assert run.plot().axes[0].get_title("left") == f"Step {step} on cpu, rank 1"
    assert memcallbacks.compare(run, run).categories.a_bytes.sum() == run.peak().peak_bytes
