"""The dynamic programme against brute force: every plan, scored by simulating its whole step."""

import gc
import pickle
import weakref

import numpy as np
import pytest

from memcallbacks.planning import choice
from memcallbacks.planning.search import module_candidates
from memcallbacks.planning.search.frontier import Frontier
from memcallbacks.planning.search.problem import seconds_of
from tests.planning import models
from tests.planning.harness import search_for, step_peak


def every_plan(problem, border=0):
    if border not in problem.segments:
        yield []
    for segment in problem.segments.get(border, ()):
        for rest in every_plan(problem, segment.end):
            yield [segment, *rest]


def dense_block():
    from torchvision.models.densenet import _DenseBlock

    return models.supervised(_DenseBlock(2, 4, 2, 4, 0), 2, 4, 16, 16)


def separate_calls():
    """The model itself is never called, so each layer has an op-level toll of its own."""
    model, _, batch = models.mlp(3)
    return model, lambda batch: model[2](model[1](model[0](batch))).sum(), batch


@pytest.mark.parametrize(
    ("build", "level"),
    [
        (lambda: models.mlp(3), "module"),
        (lambda: models.resnet(1), "module"),
        (dense_block, "module"),
        (lambda: models.gpt(layers=1), "module"),
        (lambda: models.cats(3), "op"),
        (lambda: models.resnet(1), "op"),
        (models.dropout, "op"),
        (separate_calls, "op"),
    ],
)
def test_the_search_agrees_with_brute_force(build, level):
    problem = search_for(*build(), level).problem
    scored = [(problem.peak(segments), seconds_of(segments)) for segments in every_plan(problem)]
    peaks, seconds = np.array(scored).T
    frontier = Frontier(problem)

    assert len(scored) > 100
    assert not frontier.approximate
    assert frontier.cheapest(peaks.min() - 1) is None
    for point, peak in enumerate(frontier.peaks):
        assert problem.peak(frontier.plan(point)) == peak
        assert seconds_of(frontier.plan(point)) == pytest.approx(frontier.seconds[point])
    for budget in np.unique(peaks):
        segments = frontier.cheapest(budget)
        assert problem.peak(segments) <= budget
        assert seconds_of(segments) == pytest.approx(seconds[peaks <= budget].min())


@pytest.mark.parametrize(("build", "level"), [(dense_block, "module"), (lambda: models.resnet(1), "op")])
def test_the_fewest_flops_and_then_the_least_time_agree_with_brute_force(build, level):
    def score(segments):
        return round(sum(segment.flops for segment in segments), 9), seconds_of(segments)

    problem = search_for(*build(), level, counts_flops=True).problem
    scored = [(problem.peak(segments), score(segments)) for segments in every_plan(problem)]
    frontier = Frontier(problem)

    assert len({flops for _, (flops, _) in scored}) > 3
    for budget in {peak for peak, _ in scored}:
        best = min(cost for peak, cost in scored if peak <= budget)
        assert score(frontier.cheapest(budget)) == pytest.approx(best)


@pytest.mark.parametrize("cap", [{"max_states": 1}, {"max_points": 4}])
def test_a_cap_is_admitted_and_its_plans_still_hold(cap):
    problem = search_for(*models.densenet()).problem
    exact, capped = Frontier(problem), Frontier(problem, **cap)

    assert capped.approximate
    assert not exact.approximate
    assert capped.seconds[-1] == 0
    for point, peak in enumerate(capped.peaks):
        assert problem.peak(capped.plan(point)) == peak
        assert capped.seconds[point] >= seconds_of(exact.cheapest(peak)) - 1e-12


def test_a_long_chain_gets_a_coarser_grid_and_says_so(monkeypatch):
    monkeypatch.setattr(module_candidates, "_MAX_SPANS", 50)
    model, loss, batch = models.mlp(16)
    plan = search_for(model, loss, batch).plan(None)

    assert plan.approximate
    assert "approximate" in str(plan)
    with plan.apply(model):
        assert step_peak(model, loss, batch) <= plan.predicted_peak_bytes < plan.baseline_peak_bytes / 2


def test_a_step_that_fits_is_searched_only_for_its_frontier(monkeypatch):
    model, loss, batch = models.mlp(3)
    search, alive = search_for(model, loss, batch), weakref.ref(model)
    with monkeypatch.context() as patch:
        patch.setattr(choice, "LEVELS", {})
        plan = search.plan(search.baseline_bytes + 100, spare_bytes=100)
        assert "fits as it is" in str(plan)
    peaks = search.plan(None).frontier()["peak_bytes"].tolist()
    del model, loss, search
    gc.collect()

    assert alive() is None
    assert plan.frontier()["peak_bytes"].tolist() == peaks
    assert pickle.loads(pickle.dumps(plan)) == plan
