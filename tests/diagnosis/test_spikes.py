"""Spikes in steps, in callbacks and between steps, and peaks that follow the batch."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from memcallbacks import MemoryTracker, MemoryTrackerCallback
from tests import trainers
from tests.support import MIB
from tests.training import WIDTH, found, line_of, train

SPIKE = 16 * MIB
both_engines = pytest.mark.parametrize("name", ["native", "profiler"])


def draw(size=SPIKE):
    torch.empty(size, dtype=torch.uint8)  # the sheet


def at_step(*steps):
    return lambda model, loss, step: step in steps and draw()


@both_engines
def test_a_one_off_spike_has_its_own_place_or_none(name):
    spike = found(train(at_step(13), engine=name), "spike")
    assert spike.step == 13
    if name == "native":
        assert "# the sheet" in line_of(spike.source)
        assert "in `draw`" in spike.message
    else:
        assert spike.source is None
        assert "aten" not in spike.message
        assert "trace=[13]" in spike.advice


def test_a_spike_in_the_first_epoch_is_no_surge():
    assert list(train(at_step(7), 10, epochs=3).findings()["kind"]) == ["spike"]


def test_a_spike_is_blamed_on_the_line_that_made_it_and_not_on_the_last_few_bytes():
    def log(model, loss, step):
        if step == 13:
            sheet = torch.ones(SPIKE // 4)  # made here
            sheet.max()

    assert "# made here" in line_of(found(train(log), "spike").source)


@pytest.mark.parametrize(("steps", "rhythm"), [((9, 19, 29), True), ((9, 19), True), ((9, 29), False)])
def test_spikes_once_an_epoch(steps, rhythm):
    assert ("once an epoch" in found(train(at_step(*steps), 10, epochs=3), "spike").message) == rhythm


def test_a_spike_between_steps_has_its_function_and_its_rhythm():
    run = train(None, 4, epochs=3, each_epoch=lambda model, tracker: draw())
    gap = found(run, "gap_peak")
    assert "# the sheet" in line_of(gap.source)
    assert "in `draw`" in gap.message
    assert "once an epoch" in gap.message
    assert (run.peak().function, run.peak().callback) == ("draw", None)


class Pictures(L.Callback):
    def __init__(self, hook, size=SPIKE):
        self.hook, self.size = hook, size

    @torch.no_grad()
    def on_validation_batch_end(self, trainer, module, outputs, batch, index, dataloader_idx=0):
        if (self.hook, index) == ("on_validation_batch_end", 7):
            draw(self.size)

    def on_train_epoch_end(self, trainer, module):
        if self.hook == "on_train_epoch_end":
            draw(self.size)


def fit(*callbacks):
    trainers.trainer(*callbacks, max_epochs=3).fit(
        trainers.Regressor(), trainers.loader(), trainers.loader(10)
    )


@pytest.mark.parametrize("order", [1, -1], ids=["before ours", "after ours"])
@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_train_epoch_end"])
def test_a_lightning_callback_is_named_through_its_helper(hook, order):
    memory = MemoryTrackerCallback(verbose=False)
    fit(*[Pictures(hook), memory][::order])
    (finding,) = memory.results.findings().itertuples()
    assert f"in `draw`, called by `Pictures.{hook}`" in finding.message
    assert "once an epoch" in finding.message
    assert "# the sheet" in line_of(finding.source)
    assert finding.advice.startswith(f"Have `Pictures.{hook}`")
    assert f"`Pictures.{hook}`" in str(memory.results.peak())


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_train_epoch_end"])
@both_engines
def test_a_lightning_callback_that_runs_out_is_named(hook, name):
    memory = MemoryTrackerCallback(verbose=False, engine=name)
    with pytest.raises(RuntimeError, match="allocate"):
        fit(Pictures(hook, 2**60), memory)
    report = memory.results.oom
    assert (report.function, report.callback, report.phase) == ("draw", f"Pictures.{hook}", "other")
    assert f"Pictures.{hook}" in report.advice[0]
    assert "batch" not in " ".join(report.advice[1:])


def test_no_change_to_the_step_is_said_to_shrink_a_callbacks_spike():
    class Enlarges(L.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, index):
            if index == 7:
                nn.functional.interpolate(batch[0][None, None], size=(2048, 2048))

    memory = MemoryTrackerCallback(verbose=False)
    fit(Enlarges(), memory)
    assert memory.results.peak().callback == "Enlarges.on_validation_batch_end"
    assert memory.results.savings().empty


def test_a_librarys_callback_has_its_own_line():
    memory, module = MemoryTrackerCallback(verbose=False), trainers.Regressor()
    module.unused = nn.Linear(512, 512, bias=False)
    pruning = L.pytorch.callbacks.ModelPruning(
        "l1_unstructured", amount=0.5, use_lottery_ticket_hypothesis=False
    )
    trainers.trainer(memory, pruning, max_epochs=1).fit(module, trainers.loader())
    gap = found(memory.results, "gap_peak")
    assert "(pruning.py:" in gap.message
    assert gap.advice.startswith("`ModelPruning.on_train_epoch_end` is a library's code")


def test_a_fastai_callback_is_named():
    basics = pytest.importorskip("fastai.basics")
    from memcallbacks.fastai import MemoryTrackerCallback

    class Show(basics.Callback):
        def after_epoch(self):
            draw()

    loader = DataLoader(TensorDataset(torch.randn(32, 8), torch.randn(32, 1)), 8)
    memory, loaders = MemoryTrackerCallback(verbose=False), basics.DataLoaders(loader, loader, device="cpu")
    basics.Learner(loaders, nn.Linear(8, 1), nn.MSELoss(), cbs=[Show(), memory]).fit(3)
    assert (
        "called by `Show.after_epoch`. Such a spike comes once an epoch"
        in found(memory.results, "gap_peak").message
    )


def test_a_trainers_callback_is_named_and_gathered_logits_are_not_blamed_on_the_batch():
    transformers = pytest.importorskip("transformers")
    from memcallbacks.transformers import MemoryTrackerCallback
    from tests.transformers import trainers

    class Samples(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                draw(4 * SPIKE)

    memory = MemoryTrackerCallback(verbose=False)
    trainers.trainer(memory, Samples()).train()
    assert "called by `Samples.on_step_end`" in found(memory.results, "gap_peak").message

    memory = MemoryTrackerCallback(verbose=False)
    given = {"eval_dataset": trainers.texts(40), "compute_metrics": lambda _: {}}
    trainers.trainer(memory, given=given, eval_strategy="epoch", num_train_epochs=1).train()
    finding = found(memory.results, "validation_peak")
    assert "(trainer_pt_utils.py:" in finding.message
    assert "preprocess_logits_for_metrics" in finding.advice
    assert "smaller" not in " ".join(memory.results.findings()["advice"])


def lengths(sizes, *, hands_over=True, draws_at=None):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    with MemoryTracker(model) as tracker:
        for size in sizes:
            batch = torch.ones(4, size, 64)
            with tracker.step(batch=batch if hands_over else None):
                model(batch).sum().backward()
                if size == draws_at:
                    draw()
    return tracker.results


@pytest.mark.parametrize("hands_over", [True, False])
@pytest.mark.parametrize("at", [1, 11])
def test_a_peak_that_follows_the_batch(at, hands_over):
    sizes = [125, 135, 145] * 6
    run = lengths([*sizes[:at], 2700, *sizes[at:]], hands_over=hands_over)
    finding = found(run, "large_batch")
    assert (finding.step, finding.severity, len(run.findings())) == (at, "info", 1)
    assert "this batch is 4 x 2,700, 20 times the median" in finding.message
    assert "truncate" in finding.advice


def test_a_batch_that_is_too_small_to_explain_a_spike_is_not_blamed():
    assert "# the sheet" in line_of(
        found(lengths([100] * 9 + [200] + [100] * 6, draws_at=200), "spike").source
    )


def test_batches_that_are_often_large_have_no_outlier():
    assert "large_batch" not in set(lengths([100] * 12 + [2700] * 6).findings()["kind"])


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return 2 * values


@pytest.mark.parametrize("has_graph", [True, False])
def test_validation_is_told_to_use_no_grad_only_if_it_does_not(has_graph):
    def validate(model, tracker):
        with tracker.step("val"), nullcontext() if has_graph else torch.no_grad():
            model(Twice.apply(torch.randn(16 * WIDTH, WIDTH)))

    advice = found(train(None, 4, epochs=1, each_epoch=validate), "validation_peak").advice
    assert ("no_grad" in advice, "smaller validation batch" in advice) == (has_graph, not has_graph)
