import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from memcallbacks.reports.curves import thinned
from tests.reports.runs import LEVELS_AFTER_OPS, ODD_NAMES
from tests.support import MIB


def lines_of(ax):
    return {line.get_label(): list(line.get_ydata()) for line in ax.lines}


def texts_of(ax):
    return [text.get_text() for text in ax.texts]


def test_a_step_has_its_levels_phases_and_peak(made):
    (ax,) = made(devices=["cuda:0"]).plot(step=0).axes
    lines = lines_of(ax)
    assert lines["allocated = active"][:-1] == LEVELS_AFTER_OPS
    assert lines["reserved"][:-1] == [level + 64 for level in LEVELS_AFTER_OPS]
    assert texts_of(ax) == ["forward", "backward", "optimizer", "Peak 23.0 MiB in aten::mm of encoder"]
    assert ax.get_ylabel() == "Memory (MiB)"


def test_the_default_is_the_highest_step_of_the_highest_rank_and_device(made):
    run = made(ranks=2, devices=["cuda:0", "cuda:1"])
    assert run.plot().axes[0].get_title("left") == "Step 5 on cuda:1, rank 1"
    assert run.plot(global_rank=0, device="cuda:0").axes[0].get_title("left") == "Step 5 on cuda:0, rank 0"


def test_categories_stack_up_to_the_peak(made):
    (ax,) = made().plot("categories", step=0).axes
    tops = {band.get_label(): band.get_paths()[0].vertices[:, 1].max() for band in ax.collections}
    assert [tops[name] for name in ("parameter", "activation", "temporary", "inside an op")] == [
        10,
        16,
        22,
        23,
    ]


def test_the_whole_run_has_epochs_findings_and_step_times(made):
    memory, rss, time = made(steps=300, per_epoch=100, leak=MIB, scales={}, ranks=2).plot("run").axes
    lines = lines_of(memory)
    assert lines["peak"] == [24 + step for step in range(300)]
    assert lines["lowest rank"] == [23 + step for step in range(300)]
    assert "leak" in lines
    assert texts_of(memory) == [" epoch 0", " epoch 1", " epoch 2", "Peak 323.0 MiB in step 299"]
    assert set(rss.lines[0].get_ydata()) == {500}
    assert list(time.lines[0].get_xdata()) == [step for step in range(300) if step not in (0, 5)]
    assert time.lines[0].get_ydata() == pytest.approx(100)


@pytest.mark.parametrize("kind", ["step", "run"])
def test_two_runs_overlaid(made, kind):
    before, after = made("_before/memory"), made("after/memory", scales={})
    ax = before.plot(kind, other=after.path).axes[0]
    highest = {name.split(":")[0].strip(): max(y) for name, y in lines_of(ax).items() if name[0] != "_"}
    assert highest == {"_before": 36, "after": 23}
    assert len(ax.get_legend().texts) == 2


def test_a_million_steps_keep_their_one_spike(million_steps):
    memory, _, time = million_steps.plot("run").axes
    assert time.lines[1].get_ydata() == pytest.approx([100] * 200)  # the median, over the extremes
    peaks = lines_of(memory)["peak"]
    assert len(peaks) <= 4000
    assert max(peaks) == 127


@given(st.lists(st.integers(0, 50) | st.just(np.nan), min_size=1, max_size=300), st.integers(4, 60))
def test_thinning_keeps_the_ends_and_the_extremes(values, most):
    values = np.array(values, dtype=float)
    kept = thinned(most, values)
    assert len(kept) <= most
    assert list(kept) == sorted(set(kept))
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    if not np.isnan(values).all():
        assert (np.nanmin(values[kept]), np.nanmax(values[kept])) == (np.nanmin(values), np.nanmax(values))


def test_a_name_is_not_read_as_mathematics(made):
    import matplotlib

    page = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        made(module=ODD_NAMES[2]).plot().savefig(page, format="svg")
    assert f"of {ODD_NAMES[2]}<" in page.getvalue()


@pytest.mark.parametrize("kind", ["step", "categories", "run"])
def test_draws_on_given_axes(made, kind):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert made().plot(kind, ax=right) is figure
    assert right.has_data()
    assert not left.has_data()


def test_a_notebook_gets_a_png(made):
    assert made().plot()._repr_png_().startswith(b"\x89PNG")


def test_runs_with_little_in_them(bare_run):
    if bare_run.steps().empty:
        with pytest.raises(ValueError, match="no steps"):
            bare_run.plot()
    else:
        assert bare_run.plot().axes[0].get_title("left") == "The whole run on cpu"
    with pytest.raises(ValueError, match=r"was traced|no operator"):
        bare_run.plot("step")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "pie"}, "'pie' is not one of"),
        ({"step": 3}, "Traced steps: 0, 5"),
        ({"kind": "run", "step": 5}, "shows every step"),
        ({"kind": "categories", "other": "run"}, "shows one run"),
        ({"kind": "run", "device": "cuda:3"}, "cuda:3"),
        ({"other": 7}, "not an object of type int"),
        ({"ax": []}, "got a list"),
    ],
)
def test_bad_arguments(made, options, message):
    with pytest.raises(ValueError, match=message):
        made().plot(**options)


def test_a_real_gpu_trace(v100):
    lines = lines_of(v100.plot().axes[0])
    assert max(lines["allocated"]) * 2**30 == 6_629_508_096
    assert np.nanmax(lines["reserved"]) * 2**30 == 12_782_141_440
    assert "active" not in lines  # a profiler trace does not have it
