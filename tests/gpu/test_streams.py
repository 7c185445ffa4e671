"""Active bytes and streams, which come from the allocator's history, and a history of the user's own."""

import time
from contextlib import contextmanager

import pytest
import torch

from memcallbacks import MemoryTracker
from memcallbacks.units import KIB
from tests.gpu.tracking import DEVICE, by_op, counter, empty, op, track
from tests.support import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine")]


@pytest.fixture
def side():
    stream = torch.cuda.Stream(DEVICE)
    yield stream
    stream.synchronize()
    empty(512)  # an allocation completes the frees that waited


@contextmanager
def users_history(**options):
    empty(512)
    torch.cuda.memory._record_memory_history(stacks="python", **options)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def history():
    return torch.cuda.memory._snapshot()["device_traces"][0]


def in_use_on(stream, size):
    """A tensor whose block stays active after its free, until the stream is synchronized."""
    tensor = empty(size)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(4 * 10**9)
    tensor.record_stream(stream)
    return tensor


def deferred_free(side):
    """A run with one, and the allocated and the active bytes that its ops must have."""
    start, kept = counter("allocated"), []

    def work():
        with op("aten::make"):
            tensor = in_use_on(side, 600 * KIB)
        with op("aten::drop"):
            del tensor
        with op("aten::meanwhile"):
            kept.append(empty(KIB))
        side.synchronize()
        with op("aten::later"):
            kept.append(empty(KIB))

    names = ["aten::make", "aten::drop", "aten::meanwhile", "aten::later"]
    levels = ([600, 0, 1, 2], [600, 600, 601, 2])
    expected = [{name: start + size * KIB for name, size in zip(names, each, strict=True)} for each in levels]
    return track(work, devices=[DEVICE]), *expected


def test_a_deferred_free_stays_active_until_its_stream_is_done(side):
    run, allocated, active = deferred_free(side)
    assert (by_op(run, "allocated_bytes"), by_op(run, "active_bytes")) == (allocated, active)
    assert list(run.steps()["peak_active_bytes"]) == [active["aten::meanwhile"]]
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.usefixtures("workspace_bytes")
def test_a_deferred_free_that_the_very_next_allocation_completes(side):
    kept, theirs = [in_use_on(side, MIB)], {}

    def work():
        with op("aten::drop"):
            kept.clear()
        theirs["aten::drop"] = counter("active")
        side.synchronize()
        time.sleep(0.001)  # the history tells two calls from one by the gap between them
        with op("aten::next"):
            kept.append(empty(256 * MIB))
        theirs["aten::next"] = counter("active")

    assert by_op(track(work, devices=[DEVICE]), "active_bytes") == theirs
    assert theirs["aten::next"] - theirs["aten::drop"] == 255 * MIB


@pytest.mark.parametrize("outlasts_step", [True, False])
def test_a_block_that_waits_from_before_the_step_is_counted_or_active_is_null(side, outlasts_step):
    start, kept = counter("allocated"), []
    with MemoryTracker(devices=[DEVICE]) as tracker, tracker.epoch():
        in_use_on(side, 600 * KIB)
        with tracker.step():
            with op("aten::first"):
                kept.append(empty(KIB))
            if not outlasts_step:
                side.synchronize()
            with op("aten::second"):
                kept.append(empty(KIB))
    expected = [start + 601 * KIB, start + 602 * KIB] if outlasts_step else [None, start + 2 * KIB]
    assert list(by_op(tracker.results, "active_bytes").values()) == expected


def test_the_users_history_is_read_and_left_as_it_was(side):
    with users_history():
        empty(123_457)
        before = history()
        run, _, active = deferred_free(side)
        assert by_op(run, "active_bytes") == active
        empty(123_457)
        assert history()[: len(before)] == before
        assert sum(entry["action"] == "alloc" and entry["size"] == 123_457 for entry in history()) == 2


def test_active_is_null_where_the_users_history_is_too_short(side):
    with users_history(max_entries=2):
        run, allocated, _ = deferred_free(side)
        assert len(history()) == 2
    assert by_op(run, "allocated_bytes") == allocated
    assert run.ops()["active_bytes"].isna().all()


def test_a_history_that_the_user_turns_on_within_a_traced_step_is_theirs():
    def work():
        empty(100)
        if not torch._C._cuda_isHistoryEnabled():
            torch.cuda.memory._record_memory_history(stacks="python")
        empty(200)

    empty(512)
    try:
        track(work, devices=[DEVICE])
        empty(300)
        assert [entry["size"] for entry in history() if entry["action"] == "alloc"] == [200, 300]
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_bytes_per_stream():
    def on(stream, size):
        with torch.cuda.stream(stream):
            return empty(size * KIB)

    def sizes(at):
        table = run.streams(at=at).set_index("stream")["size_bytes"]
        return [table.get(stream.cuda_stream, 0) - held[stream.cuda_stream] for stream in (first, second)]

    def work():
        tensors.append(on(first, 40))
        del tensors[1:]

    first, second = torch.cuda.Stream(DEVICE), torch.cuda.Stream(DEVICE)
    segments = torch.cuda.memory_snapshot()
    held = {
        stream.cuda_stream: sum(s["allocated_size"] for s in segments if s["stream"] == stream.cuda_stream)
        for stream in (first, second)
    }
    tensors = [on(first, 20), on(second, 120)]
    run = track(work, devices=[DEVICE])
    assert (sizes("peak"), sizes("end")) == ([60 * KIB, 120 * KIB], [20 * KIB, 0])
