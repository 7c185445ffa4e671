"""Levels, peaks and categories on one device, against torch's own counters."""

import threading
from collections import UserDict

import pytest
import torch

from memcallbacks import MemoryTracker
from tests.gpu.tracking import DEVICE, SQUARE, by_category, by_op, counter, empty, op, stack, track
from tests.support import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine")]

LEVELS = ("allocated", "active", "reserved")


def training():
    """A model and its step, after the steps in which libraries set themselves up."""
    torch.manual_seed(0)
    model, inputs = stack(4), torch.randn(8192, 256, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(rows=256):
        optimizer.zero_grad()
        model(inputs[:rows]).square().mean().backward()
        optimizer.step()

    for _ in range(3):
        step()
    return model, step


@pytest.mark.parametrize("trace", ["none", "all"])
def test_steps_have_torchs_levels_and_peaks(trace):
    model, step = training()
    batches, theirs = iter([8192, 64, 4096]), []

    def work():
        row = {"start_bytes": counter("allocated")}
        step(next(batches))
        row |= {f"{name}_bytes": counter(name) for name in LEVELS}
        row |= {
            f"peak_{name}_bytes".replace("_allocated", ""): counter(name, which="peak") for name in LEVELS
        }
        theirs.append(row)

    run = track(work, model, steps=3, trace=trace, devices=[DEVICE])
    steps, peaks = run.steps(), [row["peak_bytes"] for row in theirs]
    assert steps[list(theirs[0])].to_dict("records") == theirs
    assert peaks[1] < peaks[2] < peaks[0]
    assert steps["peak_exact"].all()
    assert list(steps["traced"]) == [trace == "all"] * 3
    assert set(steps["device_total_bytes"]) == {torch.cuda.get_device_properties(DEVICE).total_memory}
    if trace == "all":
        assert list(run.ops().groupby("step")["peak_bytes"].max()) == peaks


def test_ops_have_torchs_levels():
    start = torch.ones(3 * MIB + 1, device=DEVICE)
    kept, theirs = [], {}

    def work():
        for name in ("sin", "cos", "exp"):
            kept.append(getattr(torch, name)(start))
            theirs[f"aten::{name}"] = [counter(level) for level in LEVELS]

    ops = track(work, devices=[DEVICE]).ops().set_index("op")
    assert {name: [ops.loc[name, f"{level}_bytes"] for level in LEVELS] for name in theirs} == theirs


def test_backward_on_autograds_thread_has_its_phase_and_modules():
    model, step = training()
    threads = set()
    model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
    run = track(step, model, devices=[DEVICE])
    assert threads - {threading.get_ident()}
    products = run.ops().query("phase == 'backward' and op == 'aten::mm'")
    assert list(products["module"]) == list("6644220")  # the first layer's input needs no gradient
    assert set(products["alloc_bytes"]) == {SQUARE}
    assert products["label"].iloc[-1] == "0.backward.mm_1"
    saved = run.modules().set_index("module")["activation_bytes"]
    assert [saved[str(number)] for number in range(8)] == [0, SQUARE] * 4


def test_tensors_have_categories_that_add_up_to_the_level():
    model, step = training()
    sizes = by_category(track(step, model, devices=[DEVICE]).breakdown("end"))
    assert [sizes[name] for name in ("parameter", "gradient", "optimizer")] == [n * SQUARE for n in (4, 4, 8)]
    assert sum(sizes.values()) == counter("allocated")


def test_what_an_op_frees_itself_is_its_workspace():
    kept = []

    def work():
        with op("aten::with_scratch"):
            scratch = empty(MIB)
            kept.append(empty(MIB // 2))
            del scratch

    (row,) = track(work, devices=[DEVICE]).ops().to_dict("records")
    assert (row["alloc_bytes"], row["workspace_bytes"]) == (MIB // 2, MIB)
    assert row["peak_bytes"] == counter("allocated") + MIB


@pytest.mark.usefixtures("workspace_bytes")
def test_sizes_are_those_of_blocks_and_the_step_has_the_allocators_extras():
    kept, rounding = [], counter("active") - counter("requested")

    def work():
        kept.append(empty(1000))
        kept.append(empty(63 * MIB + 512))  # too little of its 64 MiB segment is left to split off

    run = track(work, devices=[DEVICE])
    assert list(run.ops()["alloc_bytes"]) == [1024, 64 * MIB]
    step = run.steps().iloc[0]
    assert step["rounding_bytes"] == rounding + 24 + MIB - 512
    assert step["inactive_split_bytes"] == counter("inactive_split") > 0


def test_retries_are_counted_for_each_step(leave_room):
    leave_room(256 * MIB)
    sizes, theirs = iter([200, 200, 220]), []

    def work():
        before = torch.cuda.memory_stats(DEVICE)["num_alloc_retries"]
        empty(next(sizes) * MIB)  # the last fits only once the cache is emptied
        theirs.append(torch.cuda.memory_stats(DEVICE)["num_alloc_retries"] - before)

    assert list(track(work, steps=3, devices=[DEVICE]).steps()["alloc_retries"]) == theirs == [0, 0, 1]


def test_pinned_bytes():
    kept = [empty(512)]
    torch._C._host_emptyCache()
    run = track(lambda: kept.append(torch.empty(32 * MIB, pin_memory=True)), steps=2, devices=[DEVICE])
    pinned = run.steps()["pinned_bytes"]
    if hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        assert pinned.diff().iloc[1] == 4 * 32 * MIB
    else:
        assert pinned.isna().all()


def test_levels_include_what_another_thread_allocates():
    kept, start = [], counter("allocated")

    def work():
        with op("aten::before"):
            kept.append(empty(MIB))
        thread = threading.Thread(target=lambda: kept.append(empty(MIB)))
        thread.start()
        thread.join()
        with op("aten::after"):
            kept.append(empty(MIB))

    run = track(work, devices=[DEVICE])
    expected = {"aten::before": start + MIB, "aten::after": start + 3 * MIB}
    for column in ("allocated_bytes", "active_bytes"):
        assert by_op(run, column).items() >= expected.items()
    assert run.tensors()["size_bytes"].sum() == start + 3 * MIB


def test_without_resets_the_users_peak_stands_and_lower_ones_are_bounds_or_recorded(engine):
    kept, sizes = empty(512), iter([MIB, MIB // 2, MIB // 2])
    torch.cuda.reset_peak_memory_stats(DEVICE)
    start = counter("allocated")
    steps = track(lambda: empty(next(sizes)), steps=3, reset_peaks=False, trace=[2], devices=[DEVICE]).steps()
    assert list(steps["peak_bytes"] - start) == [MIB, MIB // 2 if engine == "native" else 0, MIB // 2]
    assert list(steps["peak_exact"]) == [True, engine == "native", True]
    assert torch.cuda.max_memory_allocated(kept.device) == start + MIB


@pytest.mark.parametrize("trace", ["all", "none"])
def test_a_lazy_batch_is_not_read_and_what_it_stores_is_the_input(trace):
    class Lazy(UserDict):
        def __getitem__(self, key):
            pytest.fail("the batch was read")

    batch = Lazy(pixels=empty(SQUARE))
    with MemoryTracker(trace=trace, devices=[DEVICE]) as tracker, tracker.step(batch=batch):
        empty(512)
    if trace == "all":
        inputs = tracker.results.tensors().query("category == 'input'")
        assert inputs[["tensor", "size_bytes"]].values.tolist() == [["batch['pixels']", SQUARE]]


def test_nothing_stays_installed_after_an_exception():
    empty(512)
    before = dict(vars(torch._C))
    with pytest.raises(ZeroDivisionError), MemoryTracker(devices=[DEVICE]) as tracker, tracker.step():
        assert dict(vars(torch._C)) != before
        raise ZeroDivisionError
    assert {name: vars(torch._C)[name] for name in before} == before
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.hardware
def test_weights_are_the_same_bit_for_bit():
    (plain, plain_step), (watched, watched_step) = training(), training()
    for _ in range(4):
        plain_step()
    track(watched_step, watched, steps=4)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
