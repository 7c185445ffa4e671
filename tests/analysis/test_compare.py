import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memcallbacks
from memcallbacks import MemoryTracker
from tests.support import MIB
from tests.training import train

BLOCKS, DEPTH, ROWS, WIDTH = 4, 4, 4096, 64
LAYER_BYTES = ROWS * WIDTH * 4


def run_blocks(recompute):
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH), *(nn.Tanh() for _ in range(DEPTH))) for _ in range(BLOCKS)
    ]
    model = nn.Sequential(*blocks)
    with MemoryTracker(model) as tracker:
        for _ in range(6):
            with tracker.step():
                values = torch.ones(ROWS, WIDTH)
                for block in model:
                    values = checkpoint(block, values, use_reentrant=False) if recompute else block(values)
                values.sum().backward()
                del values
    return tracker.results


def test_checkpointing_shows_as_a_fall_in_activations():
    plain, saving = run_blocks(False), run_blocks(True)
    difference = memcallbacks.compare(plain.path, saving)

    activations = difference.categories.set_index("category").loc["activation"]
    assert activations["a_bytes"] == pytest.approx(BLOCKS * DEPTH * LAYER_BYTES, abs=2 * LAYER_BYTES)
    assert activations["delta_bytes"] == pytest.approx(
        -(BLOCKS - 1) * (DEPTH - 1) * LAYER_BYTES, abs=LAYER_BYTES
    )
    assert difference.peak["delta_bytes"][0] == saving.peak().peak_bytes - plain.peak().peak_bytes < 0
    assert difference.modules["module"][0] == ""
    assert difference.modules["delta_activation_bytes"][0] < 0
    recomputed = difference.ops[difference.ops["label"].str.contains("recompute.tanh")]
    assert set(zip(recomputed["a_alloc_bytes"], recomputed["b_alloc_bytes"], strict=True)) == {
        (0, LAYER_BYTES)
    }
    untraced = [run.steps().query("not traced")["duration_s"].median() for run in (plain, saving)]
    assert list(difference.step_time.loc[0, ["a_s", "b_s"]]) == untraced
    assert difference.diverges_at == 0
    assert "activation" in str(difference)


def test_the_step_at_which_the_curves_part():
    plain = train(steps=12)
    other = train(lambda model, loss, step: step == 7 and torch.ones(MIB), 10, trace="none")
    assert memcallbacks.compare(plain, plain).diverges_at is None
    difference = memcallbacks.compare(plain, other)
    assert (difference.diverges_at, len(difference.steps)) == (7, 10)
    assert difference.categories["delta_bytes"].isna().all()
    assert difference.ops["b_alloc_bytes"].isna().all()


def test_runs_with_no_figures():
    nothing = MemoryTracker().results
    assert str(memcallbacks.compare(nothing, train(steps=2))) == "The two runs have no figures in common."
    assert memcallbacks.compare(train(steps=2, devices=[]), train(steps=2)).diverges_at is None
