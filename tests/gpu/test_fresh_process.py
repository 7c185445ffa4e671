"""What only a new process shows: a device's first use, and the settings that torch reads as it starts."""

import json
import re

import pytest
import torch

import memcallbacks
from tests.gpu.tracking import by_category, mib
from tests.support import MIB, run_python

pytestmark = pytest.mark.gpu

native = pytest.mark.skipif(bool(torch.version.hip), reason="needs NVIDIA's libraries")


def test_tracking_starts_no_cuda_and_makes_no_context():
    run_python(
        """
        import torch
        from memcallbacks import MemoryTracker

        last = torch.cuda.device_count() - 1
        with MemoryTracker(trace="none") as tracker:
            torch.ones(8).sum()
        assert not torch.cuda.is_initialized()

        torch.cuda.set_device(last)
        model = torch.nn.Linear(256, 256, bias=False, device="cuda")
        inputs = torch.ones(64, 256, device="cuda")
        with MemoryTracker(model) as tracker:
            for batch in torch.utils.data.DataLoader(range(2), num_workers=1):
                with tracker.step():
                    model(inputs).sum().backward()
        assert set(tracker.results.steps()["device"]) == {f"cuda:{last}"}
        assert torch.version.hip or not any(map(torch._C._cuda_hasPrimaryContext, range(last)))
        """
    )


@pytest.mark.usefixtures("second_device")
@pytest.mark.parametrize("trace", ["all", "none"])
def test_devices_that_are_first_used_within_a_step(trace):
    script = """
        import sys, torch
        from memcallbacks import MemoryTracker

        kept = []
        with MemoryTracker(trace=sys.argv[1], dirpath="run") as tracker, tracker.epoch():
            for index in (1, 0):
                with tracker.step(), tracker.region("first use"):
                    kept.append(torch.empty(12 * 2**20, dtype=torch.uint8, device=f"cuda:{index}"))
    """
    run_python(script, trace)
    run = memcallbacks.load("run")
    steps = run.steps()
    assert steps[["step", "device"]].values.tolist() == [[0, "cuda:1"], [1, "cuda:0"], [1, "cuda:1"]]
    assert mib(steps["start_bytes"]) == mib(steps["start_reserved_bytes"]) == [0, 0, 12]
    assert mib(steps["peak_bytes"]) == [12] * 3
    assert steps["peak_exact"].all()
    assert mib(run.epochs()["delta_bytes"]) == [12, 12]
    assert mib(run.regions()["delta_bytes"]) == [12, 12, 0]
    if trace == "all":
        made = run.ops().query("alloc_bytes > 0")
        assert list(made["device"]) == ["cuda:1", "cuda:0"]
        assert mib(made["active_bytes"]) == [None, 12]  # the history cannot be on before CUDA is


def trained(warns=None, **settings):
    """A run of three steps, and torch's peak for each. Every tensor is 32 MiB, as a workspace can be."""
    script = """
        import torch
        from memcallbacks import MemoryTracker

        model = torch.nn.Linear(2048, 4096, bias=False, device="cuda")
        inputs, peaks = torch.ones(4096, 2048, device="cuda", requires_grad=True), []
        with MemoryTracker(model, dirpath="run") as tracker:
            for _ in range(3):
                with tracker.step(batch=inputs):
                    model(inputs).sum().backward()
                    peaks.append(torch.cuda.max_memory_allocated())
        print([peaks, torch.cuda.memory_allocated()])
    """
    output = run_python(script, env=settings, warns=warns).stdout
    return memcallbacks.load("run"), *json.loads(output.splitlines()[-1])


@native
@pytest.mark.parametrize("setting", [":4096:2:16:8", ":4096:8"], ids=["ampere", "hopper"])
def test_cublas_workspaces_are_filed_as_such_in_later_steps_too(setting):
    run, _, level = trained(CUBLAS_WORKSPACE_CONFIG=setting)
    workspaces = level - 4 * 32 * MIB  # all but the weight, the input and their gradients
    for step in (0, 2):
        assert by_category(run.breakdown("end", step=step))["workspace"] == workspaces


@native
def test_cuda_malloc_async_gives_levels_and_peaks_with_one_message():
    run, peaks, _ = trained("cudaMallocAsync", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    steps = run.steps()
    assert list(steps["peak_bytes"]) == peaks
    unknown = ["active_bytes", "alloc_retries", "rounding_bytes", "inactive_split_bytes"]
    assert steps[unknown].isna().all(axis=None)
    assert not steps["traced"].any()


@native
def test_expandable_segments_have_no_inactive_split():
    settings = "max_split_size_mb:64,expandable_segments:True"
    run, peaks, _ = trained("expandable segments", PYTORCH_CUDA_ALLOC_CONF=settings)
    assert list(run.steps()["peak_bytes"]) == list(run.ops().groupby("step")["peak_bytes"].max()) == peaks
    assert run.steps()["inactive_split_bytes"].isna().all()


def test_an_allocator_with_no_counters_leaves_the_processs_figures():
    run, _, _ = trained("PYTORCH_NO_CUDA_MEMORY_CACHING", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert run.steps()["rss_bytes"].notna().sum() == 3
    assert "cuda:0" not in set(run.steps()["device"])


@native
def test_the_planner_refuses_an_allocator_that_reports_no_blocks():
    script = """
        import torch
        from memcallbacks import plan_checkpoints
        from tests.gpu.tracking import stack

        model = stack(2)
        plan_checkpoints(model, lambda batch: model(batch).sum(), torch.ones(8, 256, device="cuda"))
    """
    result = run_python(script, check=False, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert re.search("PlanError: .*cudaMallocAsync", result.stderr), result.stderr
