"""What recomputation is known to get wrong. Each case is exact, or is refused with its reason."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from memcallbacks.errors import MemcallbacksWarning, PlanError, RecomputeError
from memcallbacks.planning.checkpoints import plan_checkpoints
from tests.planning import models
from tests.planning.harness import live_bytes, outcome, peak_of, recompute, search_for, step_peak
from tests.planning.models import Lambda, stack, supervised

both_levels = pytest.mark.parametrize("level", ["module", "op"])


def planned(build, level):
    model, loss, batch = build()
    plan = plan_checkpoints(model, loss, batch, level=level)
    assert plan.recomputed
    return model, loss, batch, plan


@both_levels
def test_batch_norm_counts_each_batch_once(level):
    model, loss, batch, plan = planned(models.resnet, level)
    with plan.apply(model):
        loss(batch).backward()
    counts = {
        int(module.num_batches_tracked) for module in model.modules() if isinstance(module, nn.BatchNorm2d)
    }
    assert counts == {1}


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(32, 32), nn.LeakyReLU(inplace=True), nn.Linear(32, 32)

    def forward(self, x):
        return self.last(self.act(input=self.first(x)))


def test_no_span_starts_at_a_call_that_overwrites_its_input():
    model, loss, batch = supervised(ByKeyword(), 64, 32)
    spans = [
        segment.span
        for segments in search_for(model, loss, batch).problem.segments.values()
        for segment in segments
    ]
    assert {span.calls[0][0] for span in spans if span} == {"first"}
    with recompute(model, ["act", "last"]), pytest.raises(RecomputeError, match="inputs has been modified"):
        loss(batch)


def test_an_input_that_is_overwritten_before_backward_is_refused():
    model, loss, batch = supervised(nn.Sequential(Lambda(lambda x: x + 1), nn.Linear(32, 32)), 8, 32)
    with recompute(model, ["0", "1"]):
        result = loss(batch)
        batch.zero_()
        with pytest.raises(RecomputeError, match="inputs has been modified"):
            result.backward()


@both_levels
def test_a_weight_that_is_overwritten_before_backward_is_refused(level):
    model, loss, batch, plan = planned(models.mlp, level)
    with plan.apply(model):
        result = loss(batch)
        with torch.no_grad():
            for block in model:
                block[0].bias.add_(1)  # autograd does not save it, so only a replay would go wrong
        with pytest.raises(RecomputeError, match="inplace"):
            result.backward()


def test_overwriting_a_saved_tensor_fails_as_it_does_without_a_plan():
    model = stack(nn.GELU, depth=1)
    batch = torch.randn(8, 32)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(batch).mul_(2).sum().backward()
    with recompute(model, ["0"]), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(batch).mul_(2).sum().backward()


class Keywords(nn.Module):
    def forward(this, x, *, debug, self, args, kwargs, use_reentrant):
        return torch.sin(x * debug * self * args * kwargs * use_reentrant)


def test_keyword_arguments_of_any_name_reach_the_module():
    model = nn.ModuleDict({"linear": nn.Linear(4, 4), "keywords": Keywords()})

    def loss(batch):
        keywords = {"debug": 2, "self": 3, "args": 5, "kwargs": 7, "use_reentrant": 11}
        return model["keywords"].forward(model["linear"](batch), **keywords).sum()

    batch = torch.randn(2, 4)
    expected = outcome(model, loss, batch)
    with recompute(model, ["linear", "keywords"]):
        assert outcome(model, loss, batch) == expected


@both_levels
@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_trains_itself_and_keeps_the_plan(level, how):
    model, loss, batch, plan = planned(models.resnet, level)
    plain_peak = step_peak(model, loss, batch) - live_bytes()
    expected = outcome(model, loss, batch)
    with plan.apply(model):
        loss(batch)  # a pass that never goes backward must leave nothing behind that cannot be copied
        torch.save(model, buffer := io.BytesIO())
        buffer.seek(0)
        twin = copy.deepcopy(model) if how == "deepcopy" else torch.load(buffer, weights_only=False)

    def twin_loss(batch):
        return twin(batch).square().mean()

    state = outcome(twin, twin_loss, batch)
    assert all(state[name] == value for name, value in expected.items() if name.endswith(".grad"))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert step_peak(twin, twin_loss, batch) - live_bytes() < 0.9 * plain_peak


@both_levels
def test_names_and_signatures_stay_and_nothing_is_left_after_removal(level):
    model, _, _, plan = planned(models.gpt, level)

    def looks():
        names = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
        return list(model.state_dict()), names, repr(model), inspect.signature(model.forward)

    before, attributes = looks(), [dict(vars(module)) for module in model.modules()]
    with pytest.raises(KeyError), plan.apply(model) as handle:
        assert looks() == before
        raise KeyError
    handle.remove()
    assert [vars(module) for module in model.modules()] == attributes


def test_a_forward_that_was_already_replaced_is_used_and_restored():
    model, loss, batch = models.mlp()
    for block in model:
        block[1].forward = torch.sin
    expected = outcome(model, loss, batch)
    with plan_checkpoints(model, loss, batch).apply(model):
        assert outcome(model, loss, batch) == expected
    assert all(block[1].forward is torch.sin for block in model)


def test_data_parallel_is_refused_before_and_after():
    model, loss, batch, plan = planned(models.mlp, "module")
    with pytest.raises(PlanError, match="DataParallel"):
        plan.apply(nn.DataParallel(model))
    with pytest.raises(PlanError, match="DataParallel"):
        plan_checkpoints(nn.DataParallel(model), loss, batch)
    with plan.apply(model), pytest.raises(PlanError, match="DataParallel"):
        model._replicate_for_data_parallel()  # what DataParallel calls when it has two GPUs


@both_levels
def test_a_compiled_model_is_refused_and_one_compiled_later_is_exact(level):
    model, loss, batch, plan = planned(models.dropout, level)
    expected = outcome(model, loss, batch)
    compiled = torch.compile(model, backend="eager")
    with pytest.raises(PlanError, match="compiled"):
        plan.apply(compiled)
    with plan.apply(model):
        assert outcome(model, lambda x: compiled(x).square().mean(), batch) == expected
    torch.compiler.reset()


@both_levels
def test_double_backward_and_a_retained_graph(level):
    model, loss, batch, plan = planned(models.dropout, level)

    def penalised(batch):
        batch = batch.clone().requires_grad_()
        result = loss(batch)
        result.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(result, batch, create_graph=True)
        return result + slope.square().sum()

    expected = outcome(model, penalised, batch)
    with plan.apply(model):
        assert outcome(model, penalised, batch) == expected


@both_levels
def test_planning_a_loss_with_a_gradient_penalty(level):
    model = nn.ModuleDict({"maker": stack(nn.GELU, depth=6), "critic": stack(nn.GELU, depth=1)})

    def loss(batch):
        made = model["maker"](batch)
        (slope,) = torch.autograd.grad(model["critic"](made).sum(), made, create_graph=True)
        return slope.square().mean()

    batch = torch.randn(1024, 32)
    expected = outcome(model, loss, batch)
    plan = plan_checkpoints(model, loss, batch, level=level)
    assert plan.recomputed
    assert not any("critic" in span for span in plan.recomputed)
    with plan.apply(model):
        assert outcome(model, loss, batch) == expected
        assert step_peak(model, loss, batch) == pytest.approx(plan.predicted_peak_bytes, rel=0.001)


def test_a_replay_sees_the_mode_and_the_weights_of_the_forward_pass():
    model, _, batch = models.dropout()

    def loss(batch):
        doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
        result = torch.func.functional_call(model.train(), doubled, batch).sum()
        model.eval()
        return result

    expected = outcome(model, loss, batch)
    with recompute(model, ["0", "1"]):
        assert outcome(model, loss, batch) == expected


def test_hooks_of_children_fire_again_in_a_function_named_replay():
    model, loss, batch = models.mlp(2)
    replaying = []

    def note(*_):
        replaying.append(any(frame.function == "replay" for frame in inspect.stack(0)))

    model[0][0].register_forward_hook(note)
    with recompute(model, ["0"]):
        loss(batch).backward()
    assert replaying == [False, True]


def hidden_generator():
    generator = torch.Generator()

    def noisy(x):
        return torch.sin(x + torch.rand(x.shape, generator=generator))

    return *supervised(stack(lambda: Lambda(noisy)), 1024, 32), generator


def test_state_that_cannot_be_put_back_is_noticed_and_ops_cope_with_it():
    model, loss, batch, generator = hidden_generator()
    with recompute(model, ["0"]), pytest.raises(RecomputeError, match="other tensors than the first"):
        loss(batch).backward()

    plan = plan_checkpoints(model, loss, batch, level="op")
    generator.manual_seed(0)
    expected = outcome(model, loss, batch), generator.get_state().tolist()
    generator.manual_seed(0)
    with plan.apply(model):
        assert (outcome(model, loss, batch), generator.get_state().tolist()) == expected


class Tally:
    def __init__(self):
        self.count = torch.zeros(())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def forward(self, x):
        self.tally.count += 1
        return x.sin()


class Borrowing(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.borrowed = [norm]  # not a child

    def forward(self, x):
        return self.borrowed[0](x.sin())


def test_modules_that_cannot_run_twice_are_planned_around_and_named():
    norm = nn.BatchNorm1d(32)
    model = nn.Sequential(
        stack(nn.GELU), Counting(), Borrowing(norm), norm, nn.SyncBatchNorm(32), stack(nn.GELU)
    )
    model, loss, batch = supervised(model, 1024, 32)
    expected = outcome(model, loss, batch)
    plan = plan_checkpoints(model, loss, batch)

    assert "1: 1 changes its own state" in str(plan)
    assert "2: it calls a BatchNorm1d whose buffers" in str(plan)
    assert "4: it talks to other ranks" in str(plan)
    model[1].tally.count.zero_()
    with plan.apply(model):
        assert outcome(model, loss, batch, steps=2) == expected
    assert model[1].tally.count == 2


def test_other_operators_than_planned_warn_once_and_stay_exact():
    model, loss, batch, plan = planned(models.mlp, "op")
    for block in model:
        block[1].forward = lambda x: F.leaky_relu_(x).cos()
    expected = outcome(model, loss, batch)
    with plan.apply(model), pytest.warns(MemcallbacksWarning, match="other operators") as warnings:
        assert outcome(model, loss, batch) == expected
    assert len(warnings) == 1


@both_levels
def test_other_batch_sizes_evaluation_and_an_interrupted_pass_do_not_disturb_it(level):
    model, loss, batch, plan = planned(models.resnet, level)
    expected = outcome(model, loss, batch[:3])
    with plan.apply(model):
        assert outcome(model, loss, batch[:3]) == expected
        with torch.inference_mode():
            loss(batch)
        with model[5].conv2.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            loss(batch)
        assert step_peak(model, loss, batch) == pytest.approx(plan.predicted_peak_bytes, rel=0.001)


@both_levels
def test_a_graph_that_is_dropped_is_freed_without_the_garbage_collector(level):
    model, loss, batch, plan = planned(models.densenet, level)

    def abandon(times):
        for _ in range(times):
            loss(batch)

    with plan.apply(model):
        gc.disable()
        try:
            assert peak_of(lambda: abandon(3)) == pytest.approx(peak_of(lambda: abandon(1)), rel=0.001)
            other = batch.clone()
            storage = weakref.ref(other.untyped_storage())
            loss(other).backward()
            del other
            assert storage() is None
        finally:
            gc.enable()
