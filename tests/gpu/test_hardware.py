"""Checks on a real CUDA or ROCm device: `make test-gpu`. Expected values come from torch's own counters."""

import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker
from tests.gpu.tracking import track, track_with_messages
from tests.support import MIB, run_python

pytestmark = pytest.mark.gpu

DEVICE = "cuda:0"


def training(width=1024, batch=512, compiled=False):
    """A model, its optimizer and a step, after the steps in which libraries set themselves up."""
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(width, width), nn.ReLU()))).to(
        DEVICE
    )
    optimizer = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model) if compiled else model
    inputs = torch.randn(batch, width, device=DEVICE)

    def step(rows=batch):
        optimizer.zero_grad()
        forward(inputs[:rows]).square().mean().backward()
        optimizer.step()

    for _ in range(3):
        step()
    return model, optimizer, step


def levels():
    stats = torch.cuda.memory_stats(DEVICE)
    return [stats[f"{name}_bytes.all.current"] for name in ("allocated", "active", "reserved")]


@pytest.mark.parametrize("trace", ["none", "all"])
def test_peaks_equal_max_memory_allocated(trace):
    model, _, step = training(batch=8192)
    batches, theirs = iter([8192, 64, 4096]), []

    def work():
        step(next(batches))
        theirs.append(torch.cuda.max_memory_allocated(DEVICE))

    run = track(work, model, steps=3, trace=trace, devices=[DEVICE])
    assert list(run.steps()["peak_bytes"]) == theirs
    assert theirs[1] < theirs[2] < theirs[0]
    if trace == "all":
        assert list(run.ops().groupby("step")["peak_bytes"].max()) == theirs


def test_levels_after_each_op_equal_memory_stats():
    start = torch.ones(3 * MIB + 1, device=DEVICE)
    kept, theirs = [], {}

    def work():
        for name in ("sin", "cos", "exp"):
            kept.append(getattr(torch, name)(start))
            theirs[f"aten::{name}"] = levels()

    ops = track(work, devices=[DEVICE]).ops().set_index("op")
    columns = ["allocated_bytes", "active_bytes", "reserved_bytes"]
    assert {name: list(ops.loc[name, columns]) for name in theirs} == theirs


def test_backward_has_modules_and_tensors_have_categories():
    model, _, step = training()
    run = track(step, model, steps=2, devices=[DEVICE])
    backward = run.ops(step=1).query("phase == 'backward' and op == 'aten::mm'")
    assert set(backward["module"]) == {"0", "2", "4", "6"}
    sizes = run.breakdown("end", step=1).set_index("category")["size_bytes"]
    weights = sum(parameter.nbytes for parameter in model.parameters())
    # A block may be up to 1 MiB larger than its tensor.
    assert weights <= sizes["parameter"] <= weights + 4 * MIB
    assert weights <= sizes["gradient"] <= weights + 4 * MIB
    assert sizes.sum() == run.steps()["allocated_bytes"].iloc[1]


def test_active_exceeds_allocated_under_record_stream():
    side, small = torch.cuda.Stream(DEVICE), torch.ones(8, device=DEVICE)
    small.sin().cos()  # loading a kernel may wait for all streams
    kept, theirs = [], {}

    def work():
        block = torch.empty(64 * MIB, dtype=torch.uint8, device=DEVICE)
        with torch.cuda.stream(side):
            kept.append(torch.empty(2 * MIB, dtype=torch.uint8, device=DEVICE))
            torch.cuda._sleep(2 * 10**9)
        block.record_stream(side)
        del block
        kept.append(small.sin())
        theirs["aten::sin"] = levels()[:2]
        side.synchronize()
        kept.append(small.cos())
        theirs["aten::cos"] = levels()[:2]

    run = track(work, devices=[DEVICE])
    ops = run.ops().set_index("op")
    assert {name: list(ops.loc[name, ["allocated_bytes", "active_bytes"]]) for name in theirs} == theirs
    assert theirs["aten::sin"][1] - theirs["aten::sin"][0] >= 64 * MIB
    assert run.streams(at="end").set_index("stream").loc[side.cuda_stream, "size_bytes"] >= 2 * MIB
    assert not torch._C._cuda_isHistoryEnabled()


def test_the_users_history_stays_on_and_whole():
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        marker = torch.empty(123_457, dtype=torch.uint8, device=DEVICE)
        run, _ = track_with_messages(marker.clone, steps=2, devices=[DEVICE])
        entries = torch.cuda.memory._snapshot()["device_traces"][0]
        assert sum(entry["action"] == "alloc" and entry["size"] == 123_457 for entry in entries) == 3
        assert run.ops(step=0)["active_bytes"].notna().all()
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_a_real_out_of_memory_error_passes_unchanged_and_is_explained():
    model, _, step = training()
    too_much = 2 * torch.cuda.get_device_properties(DEVICE).total_memory
    with pytest.raises(torch.OutOfMemoryError), MemoryTracker(model) as tracker, tracker.step():
        step()
        torch.empty(too_much, dtype=torch.uint8, device=DEVICE)
    assert DEVICE in str(tracker.results.oom)
    assert tracker.results.steps(device=DEVICE)["traced"].all()


def test_a_compiled_model_is_not_recompiled_and_has_its_peaks():
    model, _, step = training(compiled=True)
    theirs = []

    def work():
        step()
        theirs.append(torch.cuda.max_memory_allocated(DEVICE))

    with torch._dynamo.config.patch(error_on_recompile=True):
        run = track(work, model, steps=2, trace=[1], nvtx=True, devices=[DEVICE])
    assert list(run.steps()["peak_bytes"]) == theirs
    assert run.ops()["peak_bytes"].max() == theirs[1]
    assert run.ops()["compiled"].any()


def test_weights_are_the_same_bit_for_bit():
    plain, _, plain_step = training()
    watched, _, watched_step = training()
    for _ in range(4):
        plain_step()
    track(watched_step, watched, steps=4)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))


def test_the_drivers_figures_are_plausible():
    """A container may hide the process's own figure, but not the device's."""
    if torch.version.hip:
        pytest.skip("needs NVML")
    model, _, step = training()
    row = track(step, model, trace="none", devices=[DEVICE]).steps().iloc[0].dropna()
    ours = row["reserved_bytes"] + row.get("outside_bytes", 0)
    assert ours <= row["device_used_bytes"] <= 1.05 * row["device_total_bytes"]


def test_a_fresh_process_gets_no_context_that_it_did_not_ask_for_and_its_workspaces_are_named():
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
        if not torch.version.hip:
            assert not any(map(torch._C._cuda_hasPrimaryContext, range(last)))
            assert "workspace" in set(tracker.results.tensors("end", step=1)["category"])
        """
    )


def test_a_model_on_two_devices_has_the_peak_of_each():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    model = nn.ModuleList(nn.Linear(2048, 2048, device=f"cuda:{index}") for index in (0, 1, 1))
    theirs = []

    def work():
        value = torch.ones(256, 2048)
        for layer in model:
            value = layer(value.to(layer.weight.device))
        value.sum().backward()
        theirs.extend(map(torch.cuda.max_memory_allocated, (0, 1)))

    run = track(work, model, devices=["cuda:0", "cuda:1"])
    assert list(run.steps()["peak_bytes"]) == list(run.ops().groupby("device")["peak_bytes"].max()) == theirs
