"""What torch's profiler and counters would lose of a step on CUDA, were nothing done about it."""

import cProfile
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker
from memcallbacks.units import KIB
from tests.gpu.tracking import DEVICE, empty, track

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine")]


@contextmanager
def short_history():
    """The user's own history, which is too short to tell the addresses of a step's events."""
    torch.cuda.memory._record_memory_history("all", None, "python", 1)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None, None, "python")


def trained(steps=2):
    """A run of an MLP whose old gradients die between two ops."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(4))).cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.zeros(512, 256, device="cuda")
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(steps):
            with tracker.step():
                loss = model(batch).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                del loss
    return tracker.results, torch.cuda.memory_allocated()


@pytest.mark.parametrize("history", [nullcontext, short_history])
def test_under_cprofile_a_breakdown_sums_to_its_level(history):
    with cProfile.Profile(), history():
        run, level = trained()

    at_end = run.breakdown("end", step=1).set_index("category")["size_bytes"]
    assert at_end.sum() == level
    assert at_end["gradient"] == 4 * (256 * 256 + 256) * 4
    assert at_end["activation"] == at_end["temporary"] == 0
    ops = run.ops(step=1)
    start = run.steps(device=DEVICE)["start_bytes"].iloc[1]
    assert list(start + ops["delta_bytes"].cumsum()) == list(ops["allocated_bytes"])
    for op in ops.iloc[::5].itertuples():
        assert run.breakdown(op.op_index, step=1)["size_bytes"].sum() == op.allocated_bytes


def test_without_the_python_tracer_the_right_one_of_equal_blocks_is_freed():
    kept = []

    def work():
        first, second, third = (torch.empty(shape, device="cuda") for shape in [(64, 64), (16, 256), (4096,)])
        for tensor in (first, second, third):
            tensor.zero_()
        kept.extend([first, third])

    with cProfile.Profile():
        run = track(work)
    tensors = run.tensors("end")
    assert sorted(tensors.loc[tensors["born_op"].notna(), "tensor_shape"]) == [(64, 64), (4096,)]


def test_a_storage_that_is_made_and_freed_outside_any_op_is_in_the_trace():
    anchor = empty(512)
    with cProfile.Profile():
        run = track(lambda: torch.UntypedStorage(100 * KIB, device=anchor.device).nbytes())
    ops, level = run.ops(), torch.cuda.memory_allocated()
    assert list(ops["op"]) == ["(alloc)", "(free)"]
    assert list(ops["allocated_bytes"]) == list(ops["active_bytes"]) == [level + 100 * KIB, level]


@pytest.mark.parametrize("profiler", [nullcontext, cProfile.Profile])
def test_a_free_on_backwards_thread_outside_any_node_is_kept(profiler):
    """DDP and FSDP finish in such a callback."""
    weight, held = torch.zeros(128, device="cuda", requires_grad=True), []
    weight.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(held.clear))

    def work():
        held.append(empty(300 * KIB))
        weight.sum().backward()

    with profiler():
        run = track(work)
    assert 300 * KIB in list(run.ops()["freed_bytes"])
    assert run.breakdown("end")["size_bytes"].sum() == torch.cuda.memory_allocated()


def test_blocks_that_are_older_than_the_step_have_their_stream():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        older = [empty(200 * KIB), empty(100 * KIB)]
    level = torch.cuda.memory_allocated()

    def work():
        older[0].zero_()
        older.pop(0)

    sizes = track(work).streams("start").set_index("stream")["size_bytes"]
    assert not sizes.index.hasnans
    assert sizes[side.cuda_stream] == 300 * KIB
    assert sizes.sum() == level
    assert not trained()[0].streams("start", step=1)["stream"].hasnans


def deprecated_reset():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.cuda.reset_max_memory_allocated()


RESETS = {
    "cuda": torch.cuda.reset_peak_memory_stats,
    "deprecated": deprecated_reset,
    "accelerator": getattr(torch.accelerator, "reset_peak_memory_stats", None),
}


@pytest.mark.parametrize("reset_peaks", [True, False])
@pytest.mark.parametrize("way", [way for way, reset in RESETS.items() if reset])
def test_a_peak_survives_every_way_to_reset_it(way, reset_peaks):
    anchor = empty(512)
    sizes = iter([(900, 100), (200, 800), (900, 0)])

    def work():
        before, after = next(sizes)
        empty(before * KIB, anchor.device)
        RESETS[way]()
        empty(after * KIB, anchor.device)

    torch.cuda.reset_peak_memory_stats()
    steps = track(work, steps=3, trace="none", reset_peaks=reset_peaks).steps(device=DEVICE)
    level = torch.cuda.memory_allocated()
    assert list(steps["peak_bytes"] - level) == [900 * KIB, 800 * KIB, 900 * KIB]
    assert steps["peak_exact"].all()
    assert torch.cuda.max_memory_allocated() == level


def test_a_reset_that_goes_round_us_leaves_an_exact_peak_only_to_the_recorder(engine):
    older, reset = [empty(100 * KIB), empty(512)], torch._C._cuda_resetPeakMemoryStats
    level = torch.cuda.memory_allocated()

    def work():
        empty(900 * KIB)
        older.pop(0)
        reset(0)

    (step,) = track(work, trace="none").steps(device=DEVICE).itertuples()
    assert (step.peak_bytes, step.peak_exact) == (
        (level + 900 * KIB, True) if engine == "native" else (level, False)
    )


@pytest.mark.hardware
def test_the_users_profile_after_a_fit_has_kernels():
    """CUPTI has one subscriber, and a recording of ours must not spoil it for the next."""
    matrix = torch.ones(256, 256, device=DEVICE)
    with MemoryTracker():
        matrix @ matrix
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        matrix @ matrix
        torch.cuda.synchronize()
    assert any(event.device_type == torch.autograd.DeviceType.CUDA for event in theirs.events())
