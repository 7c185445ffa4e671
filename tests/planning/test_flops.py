"""`minimize="flops"`, against torch's own count of a step's FLOPs."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from memcallbacks import load_plan, plan_checkpoints
from memcallbacks.errors import UsageError
from tests.planning import models
from tests.planning.harness import outcome, step_peak


def flops_of(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def redone_share(plan, model, loss, batch):
    forward, plain = flops_of(lambda: loss(batch)), flops_of(lambda: loss(batch).backward())
    with plan.apply(model):
        planned = flops_of(lambda: loss(batch).backward())
    model.zero_grad()
    return (planned - plain) / forward


def deep_resnet():
    """A shallow one has its lowest peak in the stem, and reaches it with no convolution redone."""
    return models.resnet(8)


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("build", [deep_resnet, models.gpt])
def test_the_flops_that_are_redone_are_foreseen(build, level):
    model, loss, batch = build()
    plan = plan_checkpoints(model, loss, batch, level=level, minimize="flops")
    share = redone_share(plan, model, loss, batch)
    assert plan.redone_flops_fraction == pytest.approx(share)
    assert f"FLOPs redone    {share:.1%} of a forward pass" in str(plan)
    assert share > 0


def test_attention_on_the_cpu_is_counted():
    attend = models.Lambda(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
    model = nn.Sequential(nn.LayerNorm(16), *(nn.Sequential(attend, nn.Tanh()) for _ in range(8)))
    plan = plan_checkpoints(*models.supervised(model, 8, 2, 64, 16), level="op", minimize="flops")
    calls = sum("attention" in name for span in plan._spans for name in span.redone)
    assert plan.redone_flops_fraction == pytest.approx(calls / 8)
    assert calls


def test_a_slow_operator_is_redone_in_place_of_a_product(clock):
    slow = models.Lambda(lambda x: (x.sin(), clock.sleep(10))[0])
    layers = (layer for _ in range(4) for layer in (nn.Linear(32, 32), slow))
    model, loss, batch = models.supervised(nn.Sequential(*layers), 1024, 32)
    budget = step_peak(model, loss, batch) - batch.nbytes // 2
    quickest = plan_checkpoints(model, loss, batch, budget=budget)
    fewest = plan_checkpoints(model, loss, batch, budget=budget, minimize="flops")

    assert redone_share(quickest, model, loss, batch) > 0 == redone_share(fewest, model, loss, batch)
    assert quickest.predicted_extra_time_s < 1 < 10 <= fewest.predicted_extra_time_s < 11
    assert (quickest.redone_flops_fraction, fewest.redone_flops_fraction) == (None, 0)
    assert fewest.frontier()["extra_time_s"].max() < 41  # seconds, and not what the search minimised


class Adapted(nn.Module):
    """As under LoRA: two sums of products, which both read a wide tensor that is cheap to make."""

    def __init__(self):
        super().__init__()
        self.products = nn.ModuleList(nn.Linear(8 * 16, 16) for _ in range(4))

    def forward(self, x):
        wide, (a, b, c, d) = torch.cat([x] * 8, 1), self.products
        return (a(wide) + b(wide)).sin() * (c(wide) + d(wide))


def test_a_span_keeps_the_sum_of_its_products(tmp_path):
    model, loss, batch = models.supervised(nn.Sequential(*(Adapted() for _ in range(16))), 512, 16)
    expected = outcome(model, loss, batch)
    # A layer saves 8 wide units, two sums and a sine, and needs only its input and the sums.
    budget = step_peak(model, loss, batch) - 15 * (8 + 3 - 3) * batch.nbytes
    plan_checkpoints(model, loss, batch, budget=budget, level="op", minimize="flops").save(tmp_path / "plan")
    plan = load_plan(tmp_path / "plan")

    assert redone_share(plan, model, loss, batch) == plan.redone_flops_fraction == 0
    with plan.apply(model):
        assert outcome(model, loss, batch) == expected
        assert step_peak(model, loss, batch) <= budget


def test_an_unknown_aim_is_named():
    with pytest.raises(UsageError, match="minimize='memory' is not one of 'time', 'flops'"):
        plan_checkpoints(*models.mlp(1), minimize="memory")
