"""`MemoryBudget` on two real ranks."""

import pytest


@pytest.fixture(scope="module")
def job(launch):
    return launch("budget", torchrun=True)


@pytest.mark.parametrize(
    "name", ["ddp", "static_graph", "fsdp2", "fsdp2_deferring", "fsdp2_hybrid", "transformers", "fastai"]
)
def test_ranks_share_a_plan_and_train_the_same_within_the_budget(job, name):
    facts = [job.facts(name, rank) for rank in (0, 1)]
    assert facts[0]["recomputed"] == facts[1]["recomputed"] != []
    for each in facts:
        (plain_weights, plain_peak), (weights, peak) = each["plain"], each["kept"]
        assert weights == plain_weights
        assert peak <= each["budget"] < plain_peak


def test_a_budget_that_one_rank_cannot_meet_raises_on_all(job):
    first, second = (job.facts("refused", rank)["message"].splitlines() for rank in (0, 1))
    assert first[0] == second[0]
    assert "That peak is made of" in first[1]
    assert "That peak is made of" in second[1]
