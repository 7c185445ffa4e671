"""A plan's frontier, plot and file."""

import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from torch import nn

from memcallbacks.errors import FormatError, PlanError
from memcallbacks.planning.checkpoints import plan_checkpoints
from memcallbacks.planning.plan import load_plan
from tests.planning import models
from tests.planning.harness import outcome, step_peak

STORED = Path(__file__).parent / "stored"


def test_the_frontier_trades_time_for_memory_and_is_drawn():
    model, loss, batch = models.mlp()
    plan = plan_checkpoints(model, loss, batch, budget=int(0.8 * step_peak(model, loss, batch)))
    frontier = plan.frontier()

    assert frontier["peak_bytes"].dtype == "Int64"
    assert (frontier["peak_bytes"].diff().dropna() > 0).all()
    assert (frontier["extra_time_s"].diff().dropna() < 0).all()
    assert frontier.iloc[-1][["peak_bytes", "extra_time_s"]].tolist() == [plan.baseline_peak_bytes, 0]
    assert frontier[frontier["peak_bytes"] <= plan.budget_bytes]["chosen"].tolist()[-1]
    assert frontier["chosen"].sum() == 1

    assert plan.plot().canvas.manager is None  # pyplot does not know of it, so nothing keeps it open
    axes = Figure().subplots()
    assert plan.plot(axes) is axes.figure
    lines = {line.get_label(): line.get_xydata() for line in axes.lines}
    assert lines["this plan"].tolist() == [
        [plan.predicted_peak_bytes / 2**20, plan.predicted_extra_time_fraction]
    ]
    assert lines["budget"][0][0] == plan.budget_bytes / 2**20


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_saved_plan_is_the_same_plan(level, tmp_path):
    plan = plan_checkpoints(*models.resnet(), level=level)
    plan.save(tmp_path / "plans" / "plan.json")
    assert load_plan(tmp_path / "plans" / "plan.json") == plan


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_plan_of_format_version_1_still_works(level):
    """The stored plans are those for the lowest peak, so they must do as well as one that is made now."""
    model, loss, batch = models.mlp(4)
    plan, expected = load_plan(STORED / f"v1_{level}.json"), outcome(model, loss, batch)
    fresh = plan_checkpoints(model, loss, batch, level=level)
    with fresh.apply(model):
        lowest = step_peak(model, loss, batch)
    assert plan.level == level
    assert plan.recomputed[0] in str(plan)
    with plan.apply(model):
        assert outcome(model, loss, batch) == expected
        assert step_peak(model, loss, batch) == lowest < fresh.baseline_peak_bytes


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: models.stack(nn.GELU, depth=1), "there is no such module"),
        (lambda: models.stack(nn.SiLU, depth=4), "to be a GELU, and there is a SiLU"),
        (lambda: models.stack(nn.GELU, depth=4, width=8), "shapes of the parameters"),
        (lambda: models.stack(nn.GELU, depth=5), "shapes of the parameters"),
    ],
)
def test_a_plan_for_another_model_is_refused_and_changes_nothing(other, message):
    model = other()
    with pytest.raises(PlanError, match=message):
        load_plan(STORED / "v1_module.json").apply(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_older_plan_leaves_the_cache_on(tmp_path):
    model, _, batch = models.gpt(layers=1, use_cache=True)
    plan = plan_checkpoints(model, lambda batch: model(batch, labels=batch).loss, batch)
    stored = plan.__getstate__() | {"spans": [], "savings": []}
    del stored["cache_off"]
    (tmp_path / "older.json").write_text(json.dumps(stored))
    for each, cache in ((plan, "NoCache"), (load_plan(tmp_path / "older.json"), "DynamicCache")):
        with each.apply(model):
            assert type(model(batch).past_key_values).__name__ == cache


def test_one_plan_at_a_time():
    model, loss, batch = models.mlp(4)
    plan = load_plan(STORED / "v1_module.json")
    with plan.apply(model):
        with pytest.raises(PlanError, match="already has a plan"):
            plan.apply(model)
        with pytest.raises(PlanError, match="already has a plan"):
            plan_checkpoints(model, loss, batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, "not a checkpoint plan"),
        ({"level": "op"}, "damaged"),
        ({"spans": [{"calls": []}]}, "damaged"),
        ({"spans": [{"calls": [["nowhere", 0]]}]}, "damaged"),
        ({"modules": None}, "damaged"),
        ({"frontier": []}, "damaged"),
    ],
)
def test_a_damaged_file_is_refused(change, message, tmp_path):
    stored = json.loads((STORED / "v1_module.json").read_text())
    (tmp_path / "plan.json").write_text(json.dumps(stored | change))
    with pytest.raises(FormatError, match=message):
        load_plan(tmp_path / "plan.json")


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_file_in_which_another_tool_wrote_whole_numbers_with_a_point(level, tmp_path):
    original = STORED / f"v1_{level}.json"
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(original.read_text(), parse_int=float)))
    load_plan(tmp_path / "plan.json").save(tmp_path / "again.json")
    load_plan(original).save(tmp_path / "expected.json")
    assert (tmp_path / "again.json").read_text() == (tmp_path / "expected.json").read_text()


def test_broken_json_is_refused_with_its_place(tmp_path):
    (tmp_path / "plan.json").write_text('{"format": "memcallbacks-plan",\n}')
    with pytest.raises(FormatError, match=r"not valid JSON .* line \d"):
        load_plan(tmp_path / "plan.json")


@pytest.mark.parametrize("content", [b"", b"[]", b"\x80\x04\xff", b'{"format": "memcallbacks-plan", "ver'])
def test_another_file_is_refused(content, tmp_path):
    (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(FormatError, match="not a checkpoint plan"):
        load_plan(tmp_path / "plan.json")
