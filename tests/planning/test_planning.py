"""`plan_checkpoints` as a user calls it."""

import gc
import io
import pickle
import warnings
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from memcallbacks import MemoryTracker, progress
from memcallbacks.errors import BudgetError, MemcallbacksWarning, PlanError, UsageError
from memcallbacks.planning.checkpoints import plan_checkpoints
from memcallbacks.planning.probe import backups
from tests.planning import models
from tests.planning.harness import as_bytes, live_bytes, outcome, peak_of, state_of, step_peak


def heavy():
    """Its weights, gradients and optimizer state are about as large as its activations."""
    return models.supervised(models.stack(nn.GELU, depth=6, width=256), 512, 256)


def train(model, loss, batch, optimizer, zero_grad="before_forward", steps=2):
    for _ in range(steps):
        if zero_grad == "before_forward":
            optimizer.zero_grad()
        result = loss(batch)
        if zero_grad == "before_backward":
            optimizer.zero_grad()
        result.backward()
        optimizer.step()


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("zero_grad", ["before_forward", "before_backward", "never"])
def test_the_budget_covers_weights_gradients_and_optimizer_state(level, zero_grad):
    model, loss, batch = heavy()
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"optimizer": optimizer, "level": level, "zero_grad": zero_grad}
    lowest = plan_checkpoints(model, loss, batch, **options)
    budget = (lowest.predicted_peak_bytes + lowest.baseline_peak_bytes) // 2
    plan = plan_checkpoints(model, loss, batch, budget=budget, **options)

    def measure():
        optimizer.zero_grad()
        optimizer.state.clear()
        return peak_of(lambda: train(model, loss, batch, optimizer, zero_grad))

    assert measure() == pytest.approx(plan.baseline_peak_bytes, rel=0.001)
    with plan.apply(model):
        assert plan.predicted_peak_bytes * 0.999 <= measure() <= budget


def test_a_peak_inside_the_optimizer_step_is_seen():
    model, loss, batch = models.supervised(models.stack(nn.GELU, width=256), 4, 256)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    plan = plan_checkpoints(model, loss, batch, optimizer=optimizer)
    weights = sum(parameter.nbytes for parameter in model.parameters())

    assert plan.predicted_peak_bytes == pytest.approx(5 * weights, rel=0.01)  # gradients, 2 moments, 1 root
    assert plan.recomputed == []
    assert "lowers the peak" in str(plan)


def test_planning_in_the_middle_of_training_gives_the_same_peaks():
    model, loss, batch = heavy()
    optimizer = torch.optim.AdamW(model.parameters())
    fresh = plan_checkpoints(model, loss, batch, optimizer=optimizer)
    train(model, loss, batch, optimizer)
    later = plan_checkpoints(model, loss, batch, optimizer=optimizer)
    assert later.baseline_peak_bytes == fresh.baseline_peak_bytes


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("fails", [False, True])
def test_planning_leaves_everything_as_it_was(level, steps_before, fails):
    model = nn.Sequential(
        nn.LeakyReLU(inplace=True), models.stack(nn.Dropout), nn.BatchNorm1d(32), models.Moody()
    )
    scale, stray = nn.Parameter(torch.ones(())), torch.ones((), requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), scale])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    batch, passes_left = torch.randn(64, 32), [100]

    def loss(batch):
        passes_left[0] -= 1
        return model(batch).mean() * scale * stray * (1 / passes_left[0])

    def everything():
        moments = [
            {key: as_bytes(value) for key, value in state.items()} for state in optimizer.state.values()
        ]
        others = [as_bytes(tensor) for tensor in (batch, scale, scale.grad, stray.grad)]
        objects = [id(value) for p in model.parameters() for value in (p, p.grad)]
        attributes = [sorted(vars(owner)) for owner in (*model.modules(), optimizer)]
        return state_of(model), moments, others, objects, attributes, schedule.state_dict()

    train(model, loss, batch, optimizer, steps=steps_before)
    before, held = everything(), [p.grad for p in model.parameters()]
    if fails:
        passes_left[0] = 3
        with pytest.raises(ZeroDivisionError):
            plan_checkpoints(model, loss, batch, optimizer=optimizer, level=level)
    else:
        plan_checkpoints(model, loss, batch, optimizer=optimizer, level=level)
    assert everything() == before
    assert all(p.grad is gradient for p, gradient in zip(model.parameters(), held, strict=True))


def test_planning_fires_no_hook_of_an_optimizer():
    model, loss, batch = models.mlp(2)
    optimizer, fired = torch.optim.SGD(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: fired.append("own"))
    with register_optimizer_step_post_hook(lambda *_: fired.append("global")):
        plan_checkpoints(model, loss, batch, optimizer=optimizer)
        assert fired == []
        optimizer.step()
    assert fired == ["own", "global"]


def test_an_optimizer_that_steps_in_backward_is_put_back():
    model, loss, batch = models.mlp(2)
    optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
    plan_checkpoints(model, loss, batch)
    assert not any(optimizer.state for optimizer in optimizers.values())
    optimizers.clear()  # the collector cannot see this cycle


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_failed_plan_leaves_no_tensor_behind(level):
    model, _, batch = models.gpt()

    def failing(batch):
        model(batch, labels=batch, use_cache=True)
        raise KeyError

    before = live_bytes()
    with suppress(KeyError):
        plan_checkpoints(model, failing, batch, level=level)
    assert live_bytes() == before


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("build", [models.mlp, models.resnet, models.attention])
def test_planning_takes_no_more_memory_than_the_lowest_plan(build, level):
    model, loss, batch = build()
    plans = []
    peak = peak_of(lambda: plans.append(plan_checkpoints(model, loss, batch, level=level)))
    assert peak <= plans[0].predicted_peak_bytes < 0.8 * plans[0].baseline_peak_bytes


def test_backward_gets_the_real_masks_and_the_real_inputs_of_a_checkpoint():
    """With zeros in their place, it would meet other shapes than the forward pass did."""

    def select(x):
        return x[x > 0].sin()

    model = models.stack(nn.GELU)

    def loss(batch):
        return select(model(batch)).sum() + checkpoint(select, model(batch), use_reentrant=False).sum()

    assert plan_checkpoints(model, loss, torch.randn(4096, 32)).recomputed


def test_a_batch_that_is_a_slice_of_a_read_only_data_set_is_all_that_is_copied(monkeypatch):
    np.zeros(2**22, np.int64).tofile("tokens")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has no read-only tensors
        tokens = torch.from_numpy(np.memmap("tokens", np.int64, "r"))
    model, copied, to_file = nn.Sequential(nn.Embedding(4, 32), models.stack(nn.GELU)), [], backups._to_file
    monkeypatch.setattr(backups, "_to_file", lambda f, each: copied.append(each.nbytes()) or to_file(f, each))
    assert plan_checkpoints(model, lambda batch: model(batch).sum(), tokens[100:1124]).recomputed
    assert max(copied) == 1024 * 8


def test_planning_keeps_no_class_alive_as_one_may_hold_a_whole_model():
    class Options:
        pass

    class Layer(nn.Linear):
        pass

    layer, classes = Layer(32, 32), [weakref.ref(Options), weakref.ref(Layer)]
    layer.options = Options()
    plan_checkpoints(*models.supervised(nn.Sequential(layer, nn.GELU()), 64, 32))
    del layer, Options, Layer
    gc.collect()
    assert [each() for each in classes] == [None, None]


def test_a_budget_that_cannot_be_met_gives_the_lowest_that_can():
    model, loss, batch = models.mlp()
    with pytest.raises(BudgetError, match=r"budget of 1\.0 KiB") as raised:
        plan_checkpoints(model, loss, batch, budget="1KiB")
    lowest = pickle.loads(pickle.dumps(raised.value)).lowest_peak_bytes

    assert f"{lowest} bytes" in str(raised.value)
    with plan_checkpoints(model, loss, batch, budget=lowest).apply(model):
        assert step_peak(model, loss, batch) <= lowest
    with pytest.raises(BudgetError):
        plan_checkpoints(model, loss, batch, budget=lowest - 1)


def test_a_step_that_fits_is_left_alone():
    model, loss, batch = models.mlp()
    plan = plan_checkpoints(model, loss, batch, budget="1GiB")

    assert (plan.recomputed, plan.predicted_extra_time_s) == ([], 0)
    assert plan.predicted_peak_bytes == plan.baseline_peak_bytes
    with plan.apply(model):
        assert not any("forward" in vars(module) for module in model.modules())


class Costs(TorchDispatchMode):
    """Makes one operator slow on the fake clock."""

    def __init__(self, clock, slow):
        super().__init__()
        self.clock, self.slow = clock, slow

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.clock.sleep(op.overloadpacket is self.slow)
        return op(*args, **(kwargs or {}))


def test_the_same_step_gets_the_same_plan():
    job = models.resnet()
    assert plan_checkpoints(*job) == plan_checkpoints(*job)


@pytest.mark.parametrize(("slow", "redone"), [("sigmoid", "tanh"), ("tanh", "sigmoid")])
def test_of_two_equal_savings_the_quicker_is_chosen(clock, slow, redone):
    class Branches(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            sums = x.tanh().sum() + x.sigmoid().sum()
            return sums + x.square().sum() + (x.repeat(8, 1) * 2).sum()

    model, loss, batch = models.supervised(Branches(32, 32), 1024, 32)
    with Costs(clock, getattr(torch.ops.aten, slow)):
        baseline = plan_checkpoints(model, loss, batch, level="op").baseline_peak_bytes
        plan = plan_checkpoints(model, loss, batch, level="op", budget=baseline - batch.nbytes // 2)
    assert [span.split()[0] for span in plan.recomputed] == [redone]


def test_ops_redo_a_cat_and_not_the_layer_that_it_feeds(clock):
    model, loss, batch = models.cats(repeats=6)
    wide_bytes = 128 * 16 * 50 * 4
    baseline = step_peak(model, loss, batch)
    with Costs(clock, torch.ops.aten.addmm):
        plan = plan_checkpoints(model, loss, batch, level="op", budget=int(baseline - 4.5 * wide_bytes))
    calls = []
    model.wide.register_forward_pre_hook(lambda *_: calls.append(1))

    assert [span.split()[0] for span in plan.recomputed] == ["cat"] * 5
    with plan.apply(model):
        assert step_peak(model, loss, batch) < baseline - 4.5 * wide_bytes
    assert len(calls) == 2 * 6  # two steps


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("build", [models.resnet, models.densenet, models.gpt])
def test_a_plan_from_smaller_batches_never_runs_the_large_one(build, level):
    model, loss, batch = build(rows=16)
    sizes = set()

    def watched(batch):
        sizes.add(len(batch))
        return loss(batch)

    plan = plan_checkpoints(model, watched, batch, level=level, probe_batches=[batch[:4], batch[:2]])

    assert sizes == {2, 4}
    assert plan.estimated
    assert "estimated" in str(plan)
    assert plan.baseline_peak_bytes == pytest.approx(step_peak(model, loss, batch), rel=0.001)
    with plan.apply(model):
        assert plan.predicted_peak_bytes == pytest.approx(step_peak(model, loss, batch), rel=0.001)


def test_a_model_whose_first_step_is_special():
    model, plain_loss, batch = models.mlp()
    model.scale = None

    def loss(batch):
        if model.scale is None:
            model.scale = model(batch).std().item()
        return plain_loss(batch) / model.scale

    plan = plan_checkpoints(model, loss, batch)
    assert model.scale is None
    loss(batch)
    assert plan.baseline_peak_bytes == step_peak(model, loss, batch)
    assert plan.predicted_peak_bytes == plan_checkpoints(model, loss, batch).predicted_peak_bytes
    with plan.apply(model):
        assert plan.predicted_peak_bytes * 0.99 <= step_peak(model, loss, batch) <= plan.predicted_peak_bytes


def test_planning_under_a_running_tracker_and_with_a_graph_waiting(tmp_path):
    model, loss, batch = models.mlp()
    optimizer = torch.optim.SGD(model.parameters())
    alone = plan_checkpoints(model, loss, batch, optimizer=optimizer)
    with MemoryTracker(model, optimizer, dirpath=tmp_path) as tracker:
        plan = plan_checkpoints(model, loss, batch, optimizer=optimizer)
        with plan.apply(model), tracker.step():
            loss(batch).backward()
    assert plan.predicted_peak_bytes == alone.predicted_peak_bytes
    with alone.apply(model):
        peak = step_peak(model, loss, batch)
    assert tracker.results.steps()["peak_bytes"].max() == peak
    assert plan.predicted_peak_bytes * 0.99 <= peak <= plan.predicted_peak_bytes

    expected, waiting = outcome(model, loss, batch, steps=1), loss(batch)
    plan_checkpoints(model, loss, batch, optimizer=optimizer)
    waiting.backward()
    assert state_of(model) == expected


def test_planning_leaves_a_tracker_its_room_for_stacks(monkeypatch):
    monkeypatch.setenv("MEMCALLBACKS_RECORDER_MEMORY", "4MiB")
    model, loss, batch = models.mlp(40, rows=8)
    with MemoryTracker(model) as tracker:
        with tracker.step():
            loss(batch)
        plan_checkpoints(model, loss, batch)
        with tracker.step():
            loss(batch).backward()
    assert tracker.results.ops(step=1).query("op == 'aten::linear'")["source"].notna().sum() == 40


def test_a_model_in_eval_mode_is_pointed_out():
    model, loss, batch = models.mlp(2)
    with pytest.warns(MemcallbacksWarning, match="eval mode"):
        plan_checkpoints(model.eval(), loss, batch)


def dropout_on_a_gpu(level):
    """A plan for 70% of the peak, and the peaks and gradients of a step without it and with it."""
    model, loss, batch = models.supervised(models.stack(nn.Dropout, depth=12, width=256).cuda(), 2**16, 256)
    batch = batch.cuda()

    def measure():
        model.zero_grad()
        torch.manual_seed(0)
        torch.cuda.reset_peak_memory_stats()
        loss(batch).backward()
        return torch.cuda.max_memory_allocated(), [as_bytes(p.grad.cpu()) for p in model.parameters()]

    plain = measure()
    plan = plan_checkpoints(model, loss, batch, level=level, budget=int(0.7 * plain[0]))
    with plan.apply(model):
        return plan, plain, measure()


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["module", "op"])
def test_a_plan_meets_its_budget_on_a_gpu(level):
    plan, _, (peak, _) = dropout_on_a_gpu(level)
    assert peak <= plan.budget_bytes
    assert peak == pytest.approx(plan.predicted_peak_bytes, rel=0.01)


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("level", ["module", "op"])
def test_a_plan_changes_no_gradient_on_a_gpu(level):
    _, (_, expected), (_, gradients) = dropout_on_a_gpu(level)
    assert gradients == expected


def test_a_progress_bar_shows_on_a_terminal_unless_turned_off(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        progress, "Console", lambda **_: Console(file=screen, force_terminal=True, _environ={})
    )
    plan_checkpoints(*models.mlp(2), verbose=False)
    assert screen.getvalue() == ""
    plan_checkpoints(*models.mlp(2))
    assert "Searching for a plan" in screen.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"level": "layer"}, "level='layer' is not one of 'module', 'op'"),
        ({"zero_grad": True}, "zero_grad=True is not one of"),
        ({"budget": "lots"}, "'lots' is not a clear size"),
        ({"model": print}, "Expected a torch.nn.Module"),
        ({"model": nn.LazyLinear(2)}, "lazy modules"),
        ({"model": nn.Linear(2, 2, device="meta")}, "is on meta"),
        ({"loss": torch.ones(())}, "must be a function"),
        ({"loss": lambda batch: batch}, r"not a tensor of shape \[1024, 32\]"),
        ({"loss": lambda batch: None}, "not NoneType"),
        ({"loss": lambda batch: batch.sum()}, "has no gradient"),
        ({"model": nn.Linear(2, 2)}, "called no module of `model`"),
        ({"optimizer": "adam"}, "must be an optimizer"),
        ({"optimizer": torch.optim.LBFGS([torch.ones(1)])}, "LBFGS"),
        ({"probe_batches": [torch.ones(2, 32)]}, "list of two batches"),
        ({"probe_batches": [torch.ones(2, 32)] * 2}, "must differ in size"),
        ({"probe_batches": [2, 4]}, "must differ in size"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = dict(zip(("model", "loss", "batch"), models.mlp(2), strict=True))
    with pytest.raises(UsageError, match=message):
        plan_checkpoints(**{**arguments, **change})


def test_a_step_that_does_not_repeat_is_refused():
    model, _, batch = models.mlp()
    depths = iter(range(1, 7))
    with pytest.raises(PlanError, match="different paths"):
        plan_checkpoints(model, lambda batch: model[: next(depths)](batch).sum(), batch)
    with pytest.raises(PlanError, match="different paths"):
        plan_checkpoints(
            model, lambda x: model[: len(x)](x).sum(), batch, probe_batches=[batch[:2], batch[:4]]
        )
