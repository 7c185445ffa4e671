"""Real out-of-memory errors of CUDA's allocator, in each phase of training."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.units import format_bytes
from tests.gpu.tracking import DEVICE, by_category, empty, stack
from tests.support import MIB

pytestmark = pytest.mark.gpu

WIDTH = 4096
UNIT = WIDTH * WIDTH * 4  # 64 MiB: a weight, or a square batch. Each gets a segment of its own.
SPARE = 3 * UNIT // 4  # for small tensors, and for the workspace that torch 2.16 takes in each product
traced_or_not = pytest.mark.parametrize("trace", ["all", "none"])


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Nothing is frozen here: a leftover that the heap scan cannot see would pass for an activation."""
    gc.unfreeze()


def run_out(work, *tracked, stage="train", batch=None, **options):
    """The report of a step that fails. The caller gets torch's own error."""
    tracker = MemoryTracker(*tracked, **{"devices": [DEVICE], **options})
    with pytest.raises(torch.OutOfMemoryError), tracker, tracker.step(stage, batch=batch):
        work()
    assert tracker.results.steps()["traced"].all() == (options.get("trace") != "none")
    return tracker.results.oom


def units(report):
    """Each category in whole tensors. `other` and `workspace` may hold what earlier tests left."""
    sizes = by_category(report.breakdown)
    counts = {
        name: round(size / UNIT, 2) for name, size in sizes.items() if name not in ("other", "workspace")
    }
    return {name: count for name, count in counts.items() if count}


def square():
    return torch.ones(WIDTH, WIDTH, device=DEVICE)


@traced_or_not
def test_moving_the_weights(leave_room, trace):
    model = stack(4, WIDTH, "meta")
    leave_room(3 * UNIT + SPARE)
    report = run_out(lambda: model.to_empty(device=DEVICE), model, trace=trace)
    assert (report.device, report.module, report.moved_bytes) == (DEVICE, "6", 4 * UNIT)
    assert units(report) == {"parameter": 3}
    assert "while moving a model of 256.0 MiB" in str(report)
    assert "model itself is too large" in report.advice[0]


def test_one_weight_that_is_larger_than_the_device_is_no_matter_of_shapes():
    rows = 2 * torch.cuda.get_device_properties(DEVICE).total_memory // 4
    model = nn.Embedding(rows, 1, device="meta")
    report = run_out(lambda: model.to_empty(device=DEVICE), trace="none")
    assert (report.cause, report.moved_bytes) == ("request", 4 * rows)
    assert "model itself is too large" in report.advice[0]


@traced_or_not
def test_moving_the_batch(leave_room, trace):
    model, batch = stack(1, WIDTH), torch.empty(1, WIDTH).expand(4 * WIDTH, WIDTH)
    leave_room(3 * UNIT + SPARE)
    report = run_out(lambda: model(batch.to(DEVICE)), model, trace=trace)
    assert (report.phase, report.module, report.requested_bytes) == ("other", None, 4 * UNIT)
    assert report.op == ("aten::to" if trace == "all" else None)
    assert units(report) == {"parameter": 1}
    assert "The request is larger than all that was alive" in report.advice[0]


@traced_or_not
def test_forward(leave_room, trace):
    model, batch = stack(4, WIDTH), square()
    leave_room(3 * UNIT + SPARE)
    report = run_out(lambda: model(batch), model, trace=trace)
    assert (report.phase, report.module, report.requested_bytes, report.cause) == (
        "forward",
        "5",
        UNIT,
        "use",
    )
    assert report.op == ("aten::relu" if trace == "all" else None)
    assert units(report) == {"parameter": 4, "input": 1, "activation": 3}  # of two ReLUs, and a third's input
    assert ("`checkpointing` lowers" if trace == "all" else "plan_checkpoints") in " ".join(report.advice)
    assert "`batch`" not in " ".join(report.advice)  # the step needs it


@traced_or_not
def test_a_large_batch_is_not_blamed_on_a_small_model(leave_room, trace):
    model, batch = stack(2), torch.ones(16 * UNIT // 1024, 256, device=DEVICE)
    leave_room(SPARE)
    report = run_out(lambda: model(batch), model, batch=batch, trace=trace)
    assert report.tensors.iloc[0][["category", "tensor", "size_bytes"]].tolist() == [
        "input",
        "batch",
        16 * UNIT,
    ]
    (tip,) = report.advice
    assert ("`smaller_batch`" if trace == "all" else "smaller batch") in tip
    assert "off the device" not in tip


def test_a_data_set_on_the_device_is_told_from_its_batch(leave_room):
    model, images = stack(2), torch.ones(16 * UNIT // 1024, 256, device=DEVICE)
    leave_room(SPARE)
    batch = images[: UNIT // 1024]
    report = run_out(lambda: model(batch), model, batch=batch)
    assert "Keep the rest of the data off the device." in report.advice


@traced_or_not
def test_backward(leave_room, trace):
    model, batch = stack(4, WIDTH), square()
    leave_room(5 * UNIT + SPARE)  # forward needs five at once, and saves four
    report = run_out(lambda: model(batch).sum().backward(), model, batch=batch, trace=trace)
    assert (report.phase, report.requested_bytes) == ("backward", UNIT)
    assert report.module == ("6" if trace == "all" else None)
    # The last ReLU's output has gone. Its gradient is there, and the first of the last layer's two.
    assert units(report) == {"parameter": 4, "input": 1, "activation": 3, "temporary": 2}


def with_gradients(optimizer_class, **options):
    """A model of three weights, its optimizer, and a step that has a graph but no large activations.

    All of it stays under 1 GiB, where the error's message gives the level to 10 KiB.
    """
    model = stack(3, WIDTH)
    optimizer = optimizer_class(model.parameters(), **options)
    model(torch.ones(1, WIDTH, device=DEVICE)).sum().backward()

    def step():
        torch.ones(1, device=DEVICE, requires_grad=True).sum().backward()
        optimizer.step()

    return model, optimizer, step


@traced_or_not
@pytest.mark.parametrize(("foreach", "temporaries"), [(True, 2), (False, 1)])
def test_the_optimizers_temporaries(leave_room, workspace_bytes, trace, foreach, temporaries):
    model, optimizer, step = with_gradients(torch.optim.AdamW, foreach=foreach)
    leave_room((6 + temporaries) * UNIT + SPARE)
    report = run_out(step, model, optimizer, trace=trace)
    assert report.phase == "optimizer"
    assert units(report) == {"parameter": 3, "gradient": 3, "optimizer": 6, "temporary": temporaries}
    assert by_category(report.breakdown).get("workspace", 0) <= workspace_bytes
    assert "fused=True" in report.advice[0]
    assert ("foreach=False" in str(report)) == (foreach and trace == "none")
    assert "batch" not in " ".join(report.advice)
    assert report.free_bytes < report.requested_bytes  # of the share that the process is allowed


@traced_or_not
def test_temporaries_that_the_optimizers_frames_still_hold(leave_room, trace):
    model, optimizer, step = with_gradients(torch.optim.Adadelta)
    leave_room((6 + 3) * UNIT + SPARE)  # for the state, and the first of two lists of roots
    report = run_out(step, model, optimizer, trace=trace)
    assert units(report) == {"parameter": 3, "gradient": 3, "optimizer": 6, "temporary": 3}


@traced_or_not
@pytest.mark.parametrize(
    ("kind", "made"),
    [(torch.optim.AdamW, 3), (partial(torch.optim.SGD, momentum=0.9), 2)],
    ids=["adam", "sgd"],
)
def test_half_made_state_of_an_optimizer_that_nobody_handed_over(leave_room, trace, kind, made):
    model, _, step = with_gradients(kind)
    leave_room(made * UNIT + SPARE)
    report = run_out(step, model, trace=trace)
    assert units(report) == {"parameter": 3, "gradient": 3, "optimizer": made}
    assert "foreach=False" not in report.advice[0]


@traced_or_not
@pytest.mark.parametrize("builds_graph", [True, False])
def test_validation(leave_room, trace, builds_graph):
    model, batch = stack(1, WIDTH), square()
    leave_room(UNIT + SPARE)
    with torch.set_grad_enabled(builds_graph):
        report = run_out(lambda: model(batch), model, stage="val", trace=trace)
    assert (report.stage, report.phase, report.module) == ("val", "forward", "1")
    assert units(report) == {"parameter": 1, "input": 1, "activation": 1}
    assert ("torch.no_grad()" in report.advice[0]) == builds_graph


@traced_or_not
def test_advice_leaves_out_what_is_in_use_or_cannot_apply(leave_room, trace):
    model, batch = stack(1).bfloat16(), torch.ones(1, UNIT // 512, 256, device=DEVICE, dtype=torch.bfloat16)
    leave_room(UNIT + SPARE)
    (tip,) = run_out(lambda: model(batch), model, batch=batch, trace=trace).advice
    assert "the batch has only one" in tip
    assert "smaller batch" not in tip
    assert "mixed precision" not in tip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_batch_is_small_enough_where_the_optimizers_state_will_not_fit(leave_room, dtype):
    model, batch = stack(4, WIDTH).to(dtype), square().to(dtype)
    optimizer, weights = torch.optim.AdamW(model.parameters()), 4 * WIDTH * WIDTH * dtype.itemsize
    leave_room(weights // 2)
    report = run_out(lambda: model(batch), model, optimizer, batch=batch)
    assert report.phase == "forward"
    assert f"need {format_bytes(4 * weights)}" in str(report)
    assert "model itself is too large" in report.advice[0]
    assert ("16-bit" in report.advice[0]) == (dtype == torch.float32)
    assert "batch" not in " ".join(report.advice)


@pytest.mark.parametrize(("last", "cause"), [(4, "fragmentation"), (12, "use")])
def test_fragmentation_is_at_fault_only_if_the_whole_step_would_fit(leave_room, last, cause):
    """A step needs two units for each row of its batch, and the cache has sixteen in pieces of one."""

    def step(rows):
        with tracker.step(batch=torch.ones(rows)):
            blocks = [empty(2 * UNIT) for _ in range(rows)]
            blocks.clear()

    leave_room(32 * UNIT + SPARE)
    tracker = MemoryTracker(devices=[DEVICE])
    with pytest.raises(torch.OutOfMemoryError), tracker:
        empty(32 * UNIT)
        kept = [empty(UNIT) for _ in range(16)]
        for rows in (2, 3, 4):
            step(rows)
        kept.clear()
        kept += [empty(UNIT) for _ in range(32)][::2]
        step(last)
    report = tracker.results.oom
    assert report.reserved_bytes - report.allocated_bytes >= 15 * UNIT
    assert report.cause == cause


def test_what_an_evaluation_has_gathered_is_not_blamed_on_its_batch(leave_room):
    model, batch, kept = stack(1), torch.ones(UNIT // 1024, 256, device=DEVICE), []
    leave_room(4 * UNIT + SPARE)
    tracker = MemoryTracker(model, devices=[DEVICE])
    with pytest.raises(torch.OutOfMemoryError), tracker, torch.no_grad():
        for _ in range(5):
            with tracker.step("val", batch=batch):
                kept.append(model(batch))
    report = tracker.results.oom
    assert f"accumulation of {format_bytes(len(kept) * UNIT)}" in str(report)
    assert report.advice[0].startswith("`kept`")
    assert "Reduce each step's outputs" in report.advice[0]
    assert "smaller batch" not in str(report)


def test_a_leak_is_named_with_all_that_it_holds_and_no_forecast(leave_room, capsys):
    model, batch, kept = stack(1), torch.ones(256, 256, device=DEVICE), []
    gc.collect()
    leave_room(45 * UNIT + SPARE)
    tracker = MemoryTracker(model, devices=[DEVICE])
    with pytest.warns(MemcallbacksWarning, match="leaking"), pytest.raises(torch.OutOfMemoryError), tracker:
        for _ in range(46):
            with tracker.step():
                model(batch).sum().backward()
                kept.append(empty(UNIT))
    report = tracker.results.oom
    (tip,) = report.advice
    assert "`kept`" in tip
    assert f"It holds {45 * UNIT / 1024 / MIB:.2f} GiB so far. Clear" in tip
    assert str(report) in capsys.readouterr().err


def test_a_copy_to_a_full_device_is_the_op_that_asked(leave_room, second_device):
    source, kept = square(), []

    def work():
        kept.append(empty(UNIT, second_device))
        source.to(second_device)

    leave_room(UNIT + SPARE, second_device)
    report = run_out(work, devices=[DEVICE, second_device])
    assert (report.device, report.op) == (second_device, "aten::to")
    assert report.breakdown["size_bytes"].sum() == torch.cuda.memory_allocated(second_device)


def test_an_error_on_a_thread_of_data_parallel_has_its_own_op_or_none(leave_room, second_device, engine):
    model = nn.DataParallel(nn.Sequential(nn.Linear(8, 8), nn.ConstantPad1d((0, UNIT), 0)).to(DEVICE), [0, 1])
    leave_room(UNIT, second_device)
    with pytest.warns(MemcallbacksWarning, match="DataParallel") if engine == "profiler" else nullcontext():
        report = run_out(lambda: model(torch.ones(2, 8)), model, devices=[DEVICE, second_device])
    assert (report.device, report.phase) == (second_device, "forward")
    assert (report.op, report.module) == (("aten::pad", "1") if engine == "native" else (None, ""))


def test_an_error_that_a_library_catches_does_not_end_tracing():
    """cuDNN tries workspaces until one fits, and each failure is an event of its own."""
    too_much, kept, theirs = 2 * torch.cuda.get_device_properties(DEVICE).total_memory, [], []
    with MemoryTracker(devices=[DEVICE]) as tracker:
        for _ in range(2):
            with tracker.step():
                with pytest.raises(torch.OutOfMemoryError):
                    empty(too_much)
                kept.append(empty(MIB))
                theirs.append(torch.cuda.memory_allocated(DEVICE))
    assert list(tracker.results.ops().groupby("step")["allocated_bytes"].last()) == theirs
    assert tracker.results.oom is None
