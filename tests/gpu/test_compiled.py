"""Inductor's kernels and CUDA graphs. Each has a process of its own, since both leave memory behind."""

import json

import pytest

import memcallbacks
from tests.gpu.tracking import SQUARE, by_category
from tests.support import run_python

pytestmark = pytest.mark.gpu

SCRIPT = """
    import sys, torch
    from memcallbacks import MemoryTracker
    from tests.gpu.tracking import stack

    model, inputs, peaks = stack(2), torch.ones(256, 256, device="cuda"), []
    forward, optimizer = torch.compile(model, mode=sys.argv[1]), torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        forward(inputs).sum().backward()
        optimizer.step()

    for _ in range(3):
        step()
    torch._dynamo.config.error_on_recompile = True
    with MemoryTracker(model, optimizer, trace=[1], nvtx=True, dirpath="run") as tracker:
        for _ in range(2):
            with tracker.step(batch=inputs):
                step()
                peaks.append(torch.cuda.max_memory_allocated())
    print([peaks, torch.cuda.memory_allocated()])
"""


@pytest.mark.parametrize(("mode", "message"), [("default", None), ("reduce-overhead", "CUDA graphs")])
def test_a_compiled_model_is_not_recompiled_and_has_torchs_figures(mode, message):
    result = run_python(SCRIPT, mode, warns=message, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"}, timeout=550)
    run, (peaks, level) = memcallbacks.load("run"), json.loads(result.stdout.splitlines()[-1])
    assert list(run.steps()["peak_bytes"]) == peaks
    assert run.ops()["peak_bytes"].max() == peaks[1]
    assert run.ops()["compiled"].any()
    sizes = by_category(run.breakdown("end"))
    assert [sizes["parameter"], sizes["optimizer"]] == [2 * SQUARE, 4 * SQUARE]
    assert sizes["gradient"] == (0 if message else 2 * SQUARE)  # a graph's outputs are only reserved
    assert sum(sizes.values()) == level
