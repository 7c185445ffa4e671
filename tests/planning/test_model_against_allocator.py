"""Random plans, run for real: the memory model must foresee their peaks, and training must not change."""

import random

import pytest

from tests.planning import models
from tests.planning.harness import outcome, random_segments, search_for, step_peak


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("build", models.ZOO, ids=lambda build: build.__name__)
def test_any_plan_is_exact_and_its_peak_is_foreseen(build, level):
    model, loss, batch = build()
    expected = outcome(model, loss, batch)
    search = search_for(model, loss, batch, level, counts_flops=True)  # which only adds kinds of span
    rng = random.Random(0)
    plans = [search.plan(None), *(search.describe(random_segments(search.problem, rng)) for _ in range(3))]

    assert any(plan.recomputed for plan in plans)
    assert plans[0].baseline_peak_bytes == pytest.approx(step_peak(model, loss, batch), rel=0.001)
    for plan in plans:
        with plan.apply(model):
            assert outcome(model, loss, batch) == expected
            measured = step_peak(model, loss, batch)
        assert measured <= plan.predicted_peak_bytes <= measured * 1.01
