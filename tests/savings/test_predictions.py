"""Each prediction of `savings()` against a run in which the change is made."""

from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.savings import Job, language_job
from memcallbacks import MemoryTracker
from tests.savings import jobs
from tests.savings.jobs import check_predictions, run_of
from tests.support import MIB

COLUMNS = ["change", "predicted_peak_bytes", "saving_bytes", "changes_results", "cost", "how"]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (jobs.lora, ["smaller_batch", "checkpointing", "chunked_loss"]),
        (jobs.eager, ["fused_attention"]),
        (jobs.llama, ["fused_optimizer"]),
        (jobs.vit, ["smaller_batch", "checkpointing", "mixed_precision", "early_zero_grad"]),
        (jobs.segresnet, ["checkpointing"]),
        (jobs.square, ["smaller_batch", "checkpointing"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_predicted_peak_is_that_of_a_run_with_the_change(make, expected):
    check_predictions(make, "cpu", expected)


def test_both_engines_predict_it(engine):
    check_predictions(jobs.segresnet, "cpu", ["checkpointing"])


def test_the_table_is_sorted_and_each_row_adds_up_to_the_peak():
    run = run_of(jobs.vit)
    table = run.savings()
    assert list(table.columns[:6]) == COLUMNS
    assert table["saving_bytes"].is_monotonic_decreasing
    assert set(table["predicted_peak_bytes"] + table["saving_bytes"]) == {run.peak().peak_bytes}
    assert set(table.query("changes_results")["change"]) == {"mixed_precision", "8bit_optimizer"}
    assert not table["is_lower_bound"].any()
    summary = run.summary()
    assert [change in summary for change in table["change"][:4]] == [True, True, True, False]


def test_8bit_state_takes_a_byte_for_each_element_and_a_scale_for_each_256():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    job = Job(model, lambda step: (torch.ones(8192, 256),), lambda net, x: net(x).sum())
    table = run_of(lambda device: job).savings().set_index("change")
    assert table.at["8bit_optimizer", "saving_bytes"] == pytest.approx(2 * 4 * 256**2 * (3 - 4 / 256), abs=64)


def test_what_cannot_help_is_not_listed():
    assert set(run_of(jobs.llama).savings()["change"]) == {"8bit_optimizer", "fused_optimizer"}
    assert "smaller_batch" not in set(run_of(jobs.eager).savings()["change"])  # of one


def test_attention_that_drops_out_has_no_fused_kernel_on_the_cpu():
    def dropping(device):
        model = jobs.small_llama(device, "eager", vocabulary=100)
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.1
        return language_job(model, 1, [256])

    assert "fused_attention" not in set(run_of(dropping).savings()["change"])


def test_a_batch_of_one_on_the_cpu_trades_the_workspace_for_an_unfolded_input(monkeypatch):
    monkeypatch.setattr("memcallbacks.savings._WORTH_SHARE", -1)  # whether it saves depends on the CPU
    predicted = run_of(jobs.segresnet).savings().set_index("change")["predicted_peak_bytes"]
    measured = run_of(jobs.segresnet, "cpu", "smaller_batch").peak().peak_bytes
    assert predicted["smaller_batch"] == pytest.approx(measured, rel=0.02)


def test_batch_norm_makes_results_change():
    def normed(device):
        job = jobs.segresnet(device, nn.BatchNorm3d)
        job.batch = lambda step: (torch.zeros(4, 1, 12, 12, 12),)
        return job

    table = run_of(normed).savings().set_index("change")
    assert table.loc[["smaller_batch", "checkpointing"], "changes_results"].all()


def peak_of_loop(rows, spike=0, validation_rows=0):
    data, model = torch.ones(2048, 64), nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 1))
    with MemoryTracker(model, verbose=False) as tracker:
        for _ in range(3):
            with tracker.step():
                model(data[:rows]).sum().backward()
            torch.empty(spike, dtype=torch.uint8)
        with tracker.step("val"), torch.no_grad():
            model(data[:validation_rows])
    return tracker.results


def predicted(run, **filters):
    return run.savings(**filters).set_index("change")["predicted_peak_bytes"].get("smaller_batch")


def test_a_loop_that_hands_over_no_batch_and_slices_its_data():
    run = peak_of_loop(512)
    assert "batch_size=256" in run.savings().set_index("change").at["smaller_batch", "how"]
    assert predicted(run) == pytest.approx(peak_of_loop(256).peak().peak_bytes, rel=0.01)


@pytest.mark.parametrize("floor", [{"spike": 20 * MIB}, {"validation_rows": 640}])
def test_no_change_to_training_gets_below_another_peak(floor):
    loop = partial(peak_of_loop, **floor)
    run = loop(512)
    assert predicted(run) == pytest.approx(loop(256).peak().peak_bytes, rel=0.01)
    assert predicted(run, step=2) == pytest.approx(peak_of_loop(256).peak().peak_bytes, rel=0.01)


def test_a_peak_between_steps_has_no_savings():
    table = peak_of_loop(512, spike=100 * MIB).savings()
    assert table.empty
    assert list(table.columns[:6]) == COLUMNS


def test_a_run_with_no_trace_says_how_to_get_one():
    with MemoryTracker(trace="none", verbose=False) as tracker, tracker.step():
        pass
    with pytest.raises(ValueError, match="trace='auto'"):
        tracker.results.savings()


@pytest.mark.parametrize("inplace", [False, True])
def test_a_chain_of_plain_layers_is_cut_into_segments(inplace):
    def chain(device, how="model(x)"):
        layers = (each for _ in range(9) for each in (nn.Linear(64, 64), nn.ReLU(inplace)))
        loss = lambda model, x: eval(how, {"torch": torch, "model": model, "x": x}).sum()  # noqa: E731
        return Job(nn.Sequential(*layers), lambda step: (torch.ones(2048, 64),), loss)

    row = run_of(chain).savings().set_index("change").loc["checkpointing"]
    peak = run_of(partial(chain, how=row.how)).peak().peak_bytes
    assert row.predicted_peak_bytes == pytest.approx(peak, rel=0.1)
    assert row.saving_bytes > peak / 5
