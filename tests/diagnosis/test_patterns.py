"""Shapes over time and advice: in real runs where a CPU can make them, else in tables built by hand."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks import workloads
from memcallbacks import MemoryTracker, Run
from memcallbacks.capture.schedule import Schedule
from memcallbacks.store.notes import Opened
from memcallbacks.store.run_data import MemoryData
from tests.support import MIB
from tests.training import WIDTH, alarms, found, line_of, train

GIB = 1024 * MIB


def test_a_periodic_spike_is_foreseen_and_traced():
    def regularise(model, loss, step):
        if step % 16 == 15:
            torch.ones(4 * MIB)  # the regulariser

    spike = found(train(regularise, 70), "spike")
    assert "every 16 steps" in spike.message
    assert "aten::ones" in spike.message
    assert "# the regulariser" in line_of(spike.source)


def test_a_surge_in_the_first_epoch():
    surge = found(train(lambda model, loss, step: step == 1 and torch.ones(4 * MIB), 6, epochs=3), "surge")
    assert surge.step == 1
    assert "cudnn" not in surge.message


def test_a_peak_in_validation_and_one_between_steps():
    def validate(model, tracker):
        with tracker.step("val"), torch.no_grad():
            model(torch.randn(16 * WIDTH, WIDTH))
        torch.ones(16 * MIB)

    run = train(None, 4, epochs=1, each_epoch=validate)
    assert found(run, "validation_peak").step == 4
    assert "between steps" in found(run, "gap_peak").message


def test_a_healthy_workload_raises_no_alarm_and_asks_for_no_trace():
    workload = workloads.build("mlp")
    with MemoryTracker(workload.model, workload.optimizer) as tracker:
        for _ in range(24):
            with tracker.step():
                workload.step()
    assert alarms(tracker.results) == []
    assert tracker.results.steps()["traced"].sum() == 3


def test_the_schedule_keeps_a_thousand_steps_to_a_few_traces_and_bounds_requests():
    def traces(asks):
        schedule, count = Schedule("auto", spot_checks=True), 0
        for step in range(1000):
            count += schedule.wants(step, "train", opens_epoch=step == 0)
            schedule.step_done("train")
            if asks:
                schedule.request(1, step)
        return count

    assert traces(asks=False) <= 12 < traces(asks=True) <= 30


STEPS = np.arange(200)


def by_hand(*notes, rank=0, **columns):
    """200 steps of a healthy GPU run, with some columns replaced."""
    plain = {"step": STEPS, "global_rank": rank, "device": "cuda:0", "stage": "train", "fit": 0}
    plain |= {"epoch": STEPS // 50, "traced": False, "duration_s": 0.1 + STEPS % 3 / 1000, "alloc_retries": 0}
    plain |= {"allocated_bytes": GIB, "peak_bytes": 4 * GIB, "reserved_bytes": 5 * GIB, "rss_bytes": 2 * GIB}
    table = pa.table(
        {name: np.broadcast_to(value, 200).tolist() for name, value in (plain | columns).items()}
    )
    return MemoryData({}, rank=rank, logs={"steps": table}, facts=list(notes))


def kinds(**columns):
    return list(Run(by_hand(**columns)).findings()["kind"])


def test_a_healthy_gpu_run_with_its_first_workspaces_has_no_findings():
    assert kinds(allocated_bytes=GIB + np.minimum(STEPS, 2) * 32 * MIB) == []


@pytest.mark.parametrize("seed", range(20))
def test_random_lengths_make_no_shape(seed):
    lengths = np.random.default_rng(seed).integers(32, 512, 200)
    assert kinds(allocated_bytes=GIB + lengths * MIB, peak_bytes=GIB + lengths * 8 * MIB) == []


def test_cudnn_benchmark_is_named_where_it_was_on():
    run = by_hand(Opened(cudnn_benchmark=True), peak_bytes=np.where(STEPS == 0, 9, 4) * GIB)
    surge = found(Run(run), "surge")
    assert surge.size_bytes == 5 * GIB
    assert "cudnn.benchmark" in surge.message


class ManyRanks(MemoryData):
    def __init__(self, each):
        super().__init__({})
        self.each = each

    def ranks(self):
        return list(range(len(self.each)))

    def log(self, name, rank, columns=None):
        return self.each[rank].log(name, rank, columns)


def test_one_rank_above_the_rest_and_what_ranks_share():
    jump = GIB + (STEPS >= 120) * GIB
    ranks = [
        by_hand(rank=rank, peak_bytes=(6 if rank == 17 else 4) * GIB, allocated_bytes=jump)
        for rank in range(20)
    ]
    run = Run(ManyRanks(ranks))
    above = found(run, "rank_imbalance")
    assert (above.global_rank, above.size_bytes) == (17, 2 * GIB)
    assert "other rank" in found(run, "jump").message
    assert list(run.findings(global_rank=3)["kind"]) == ["jump"]


def test_different_leaks_on_two_ranks_are_two_findings():
    ranks = [by_hand(rss_bytes=GIB + STEPS * 8 * MIB), by_hand(rank=1, allocated_bytes=GIB + STEPS * MIB)]
    leaks = Run(ManyRanks(ranks)).findings()
    assert [(row.global_rank, "RSS" in row.message) for row in leaks.itertuples()] == [(0, True), (1, False)]
    assert not leaks["message"].str.contains("other rank").any()


def test_runs_with_nothing_to_read():
    nulls = MemoryData({}, logs={"steps": pa.table({"step": STEPS})})
    for run in (MemoryTracker().results, Run(nulls), train(devices=[])):
        assert run.oom is None
        assert run.findings().empty
        assert run.findings()["size_bytes"].dtype == "Int64"
