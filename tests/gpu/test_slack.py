"""Steps that ask for the same sizes, and get other blocks from CUDA's cache."""

import gc

import pytest
import torch
from torch import nn

import memcallbacks
from memcallbacks import MemoryTracker
from memcallbacks.errors import MemcallbacksWarning
from memcallbacks.tracking.tracker import Tracker
from memcallbacks.units import KIB, MIB
from tests.capture.native.programs import OPS, PLACE, TENSORS, rows
from tests.gpu.tracking import DEVICE, empty, op

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("workspace_bytes")]

REQUEST, SEGMENT, SMALL = 2 * MIB, 20 * MIB, 768 * KIB
SLACK = [size * KIB for size in (0, 0, 128, 0, 1024, 64, 512, 128, 0, 300, 20, 700)]
LAST = len(SLACK) - 1


def track(work, *, made_before=False, slack=SLACK, devices=(DEVICE,)):
    """In each step the cache has one block for `REQUEST`, and that is larger by the step's `slack`."""
    gc.collect()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):  # it has a cache of its own
        [empty(SMALL) for _ in range(3)]
        with MemoryTracker(devices=devices) as tracker:
            for step, extra in enumerate(slack):
                hole, rest = empty(REQUEST + extra), empty(SEGMENT - REQUEST - extra)
                del hole
                held = [empty(REQUEST)] if made_before else []
                with tracker.step():
                    work(step, held)
                del rest, held
    return tracker.results


def large_then_small(step, held):
    empty(REQUEST)
    held += [torch.ones(SMALL, dtype=torch.uint8, device=DEVICE) for _ in range(3)]


def test_a_repeat_has_its_own_blocks_and_its_peak_where_they_put_it():
    run = track(large_then_small)
    steps = run.steps()
    assert list(steps.step[steps.traced]) == [0, 1, 2]
    for step, extra in enumerate(SLACK):
        ops, start = run.ops(step=step), steps.start_bytes[step]
        assert list(ops.delta_bytes) == [REQUEST + extra, -REQUEST - extra, SMALL, SMALL, SMALL]
        assert list(ops.allocated_bytes - start) == [REQUEST + extra, 0, SMALL, 2 * SMALL, 3 * SMALL]
        sizes, place = ([REQUEST + extra], "empty") if REQUEST + extra > 3 * SMALL else ([SMALL] * 3, "ones")
        tensors = run.tensors(step=step)
        assert list(tensors.dropna(subset="born_op").size_bytes) == sizes
        assert tensors.size_bytes.sum() == steps.peak_bytes[step] == start + sum(sizes)
        assert steps.peak_op[step] == f"aten::{place}"


def test_a_block_from_before_the_step_and_a_workspace_have_their_own_sizes_too():
    def work(step, held):
        held.clear()
        torch.ones(REQUEST, dtype=torch.uint8, device=DEVICE).sum(dtype=torch.uint8)

    run = track(work, made_before=True)
    assert run.steps().same_as_step[3:].notna().all()
    for step, extra in enumerate(SLACK):
        assert run.ops(step=step).freed_bytes[0] == REQUEST + extra
        assert run.tensors("start", step=step).size_bytes.sum() == run.steps().start_bytes[step]

    def scratch(step, held):
        with op("test::scratch"):
            empty(REQUEST)

    run = track(scratch)
    assert run.steps().same_as_step[5:].notna().all()
    found = [run.ops(step=step).workspace_bytes.max() for step in range(len(SLACK))]
    assert found == [REQUEST + extra for extra in SLACK]


def test_each_device_has_its_own_slack_and_a_running_job_can_be_read(second_device):
    found = []

    def work(step, held):
        for device in (second_device, DEVICE, second_device):
            empty(REQUEST if device == DEVICE else SMALL, device)
        if step == LAST:
            found.append(Tracker.running[-1].results.ops(step=LAST - 1))

    found.append(track(work, devices=[DEVICE, second_device]).ops(step=LAST - 1))
    small, large = [second_device, SMALL], [DEVICE, REQUEST + SLACK[LAST - 1]]
    assert [rows(ops[ops.alloc_bytes > 0], "device alloc_bytes") for ops in found] == [
        [small, large, small]
    ] * 2


def test_such_steps_follow_a_script_and_one_that_leaves_it_has_its_own_blocks():
    def work(step, held):
        empty(REQUEST)
        held += [empty(SMALL) for _ in range(3 * (step == LAST))]

    ops = track(work, slack=[*range(0, LAST * 512, 512), 100 * KIB]).ops(step=LAST)
    assert list(ops.alloc_bytes) == [REQUEST + 100 * KIB, 0, SMALL, SMALL, SMALL]
    assert ops.duration_s.isna()[0]
    assert ops.duration_s.notna()[4]


def test_steps_that_ask_for_other_sizes_are_no_repeats_though_they_get_one_block():
    run = track(lambda step, _: empty(REQUEST - step).zero_(), slack=[0] * 8)
    shapes = [run.tensors(step=step).dropna(subset="born_op").tensor_shape.item() for step in range(8)]
    assert shapes == [(REQUEST - step,) for step in range(8)]


def test_with_no_room_to_note_the_slack_a_step_repeats_only_one_with_the_same_blocks(monkeypatch):
    monkeypatch.setenv("MEMCALLBACKS_RECORDER_MEMORY", "1MiB")  # which notes that of 1,024 events

    def work(step, held):
        for _ in range(600):
            empty(REQUEST)

    run = track(work, slack=[KIB, KIB, KIB, 2 * KIB, KIB])
    assert list(run.steps().same_as_step.fillna(-1)) == [-1, -1, -1, -1, 2]


def test_a_repeat_whose_twin_has_lost_its_storages_has_no_bytes():
    path = track(large_then_small).path
    (path / "rank0/storages/000000002.parquet").write_bytes(b"")
    with pytest.warns(MemcallbacksWarning, match="damaged"):
        ops = memcallbacks.load(path).ops(step=LAST)
    assert len(ops) == 5
    assert ops[["alloc_bytes", "peak_bytes"]].isna().all(axis=None)


def train_encoder(trace):
    """It has the sizes of ViT-B/16."""
    gc.collect()
    torch.cuda.empty_cache()
    layers = (nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device=DEVICE) for _ in range(12))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.zeros(16, 197, 768, device=DEVICE)
    with MemoryTracker(model, optimizer, trace=trace, devices=[DEVICE]) as tracker:
        for _ in range(16):
            with tracker.step(batch=batch):
                loss = model(batch).sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                del loss
    return tracker.results


def test_each_step_of_a_transformer_answers_as_if_it_were_traced():
    run, reference = (train_encoder(trace) for trace in ("auto", "all"))
    steps = run.steps()
    assert steps.traced.sum() <= 6
    assert len({tuple(reference.ops(step=step).alloc_bytes) for step in steps.step}) > 8
    assert rows(steps, " ".join(PLACE)) == rows(reference.steps(), " ".join(PLACE))
    for step in steps.step:
        assert rows(run.ops(step=step), OPS) == rows(reference.ops(step=step), OPS)
        made = [each.tensors(step=step).dropna(subset="born_op") for each in (run, reference)]
        assert sorted(rows(made[0], TENSORS), key=str) == sorted(rows(made[1], TENSORS), key=str)
        assert run.tensors(step=step).size_bytes.sum() == steps.peak_bytes[step]
