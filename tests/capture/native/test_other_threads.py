"""The CPU's level when other threads and processes make and free blocks."""

from threading import Thread

import pytest
import torch
from torch.utils.data import DataLoader

from memcallbacks import MemoryTracker
from memcallbacks.watchers.heap.saved import CAN_READ


def on_another_thread(work):
    thread = Thread(target=work)
    thread.start()
    thread.join()


def block(size):
    return torch.empty(size, dtype=torch.uint8)


def rises(run, column):
    steps = run.steps()
    return (steps[column] - steps["start_bytes"][0]).tolist()


@pytest.mark.parametrize("trace", ["none", "all"])
def test_a_block_that_another_thread_frees_leaves_the_level_at_once(trace):
    with MemoryTracker(trace=trace) as tracker:
        for _ in range(3):
            with tracker.step():
                buffers, kept = [block(5000), block(300)], block(70)
                on_another_thread(buffers.clear)
                block(4000)
                del kept
    assert rises(tracker.results, "peak_bytes") == [5370] * 3
    assert rises(tracker.results, "allocated_bytes") == [0] * 3
    if trace == "all":
        born = tracker.results.tensors(step=1).dropna(subset="born_op")
        assert born["size_bytes"].tolist() == [5000, 300, 70]
        assert born["freed_op"].notna().all()


@pytest.mark.parametrize("trace", ["none", "all"])
def test_a_batch_that_another_thread_makes_counts_once(trace):
    with MemoryTracker(trace=trace) as tracker:
        with tracker.step():
            pass
        for _ in range(3):
            batch = []
            on_another_thread(lambda batch=batch: batch.append(block(5000)))
            with tracker.step(batch=batch):
                block(100)
                batch.clear()
    assert rises(tracker.results, "peak_bytes") == [0, 5100, 5100, 5100]
    assert rises(tracker.results, "allocated_bytes") == [0] * 4
    if trace == "all":
        assert tracker.results.tensors(step=2)["size_bytes"].sum() == tracker.results.peak().peak_bytes


@pytest.mark.parametrize("trace", ["none", "all"])
@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_batches_from_loader_workers_do_not_drift(request, strategy, trace, engine):
    before = torch.multiprocessing.get_sharing_strategy()
    request.addfinalizer(lambda: torch.multiprocessing.set_sharing_strategy(before))
    torch.multiprocessing.set_sharing_strategy(strategy)
    loader = DataLoader(torch.ones(12 * 16, 64), 16, num_workers=1)
    with MemoryTracker(trace=trace) as tracker:
        with tracker.step():
            pass
        for batch in loader:
            with tracker.step(batch=batch):
                batch.sum()
    levels = rises(tracker.results, "allocated_bytes")[1:]
    assert len(set(levels)) == 1
    assert (
        4 * 16 * 64 <= levels[0] <= 4 * 16 * 64 + 128
    )  # shared memory may have a header, and a loader a seed


@pytest.mark.parametrize("trace", ["none", "all"])
def test_storages_that_are_resized_in_place(trace):
    older = block(9000)
    with MemoryTracker(trace=trace) as tracker:
        for size in (9000, 0, 2000, 0):
            with tracker.step():
                if size != older.untyped_storage().nbytes():
                    older.untyped_storage().resize_(size)
    assert rises(tracker.results, "allocated_bytes") == [0, -9000, -7000, -9000]


@pytest.mark.parametrize("trace", ["none", "all"])
def test_blocks_from_an_earlier_fit_leave_the_level_once_if_they_were_in_it(trace, engine):
    logits, label = torch.ones(5000, requires_grad=True), torch.tensor(0)
    with MemoryTracker(trace=trace) as tracker, tracker.step():
        seen = [block(3000) for _ in range(200)]
        graph = torch.nn.functional.cross_entropy(logits, label)  # Python never sees its softmax
    with MemoryTracker(trace=trace) as tracker:
        with tracker.step():
            kept = [block(3000) for _ in range(200)]
        with tracker.step():
            seen.clear()
        with tracker.step():
            graph.detach_()
    before, after, last = rises(tracker.results, "allocated_bytes")
    # A traced fit's search for holders has seen what the graph saved, so that is in the later fit's level.
    saved = (logits.nbytes + 4) * (trace == "all" and CAN_READ)
    assert (before, after, last) == (3000 * len(kept), 0, -saved)
