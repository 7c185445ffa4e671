"""A trace that has lost a file gives a warning. What is still answered is right."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import memcallbacks
from memcallbacks.cli import main
from memcallbacks.errors import FormatError, MemcallbacksWarning, UsageError

TWIN, REPEAT = 2, 3


def track(folder, batch_size):
    model, inputs = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.ones(batch_size, 64)
    with memcallbacks.MemoryTracker(model, dirpath=folder, verbose=False) as tracker:
        for step in range(REPEAT + 1):
            _kept = torch.ones(100 if step == TWIN + 1 else 1000)  # so a repeat may start at another level
            with tracker.step(batch=inputs):
                model(inputs).sum().backward()
    assert tracker.results.steps()["same_as_step"][REPEAT] == TWIN
    return tracker.results


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return track(tmp_path_factory.mktemp("whole"), 64)


def without(run, files):
    shutil.copytree(run.path, "run")
    for path in Path("run/rank0").glob(files):
        path.unlink()
    return memcallbacks.load("run")


@pytest.mark.parametrize("step", [TWIN, REPEAT])
def test_without_storages_the_levels_stand_and_nothing_has_a_name(whole, step):
    run = without(whole, "storages/*")
    with pytest.warns(MemcallbacksWarning, match=r"storages/\d+.parquet is damaged"):
        pd.testing.assert_frame_equal(run.ops(step=step), ops := whole.ops(step=step))
        for at in ("start", "peak", "end", 3):
            level = whole.tensors(at, step=step)["size_bytes"].sum()
            assert run.tensors(at, step=step)[["category", "size_bytes"]].values.tolist() == [
                ["other", level]
            ]
        assert list(run.ops(step=step, categories=True)["live_other_bytes"]) == list(ops["allocated_bytes"])
        assert run.modules(step=step)["parameter_bytes"].isna().all()
        assert len(run.top_ops(step=step)) and len(run.streams(step=step))
        for kind in ("step", "categories"):
            run.plot(kind, step=step)
        run.plot("step", other=whole, step=step)
        run.to_html("report.html", step=step)


def test_without_storages_a_repeat_with_other_block_sizes_has_no_levels(whole):
    run = without(whole, "storages/*")
    Path("run/rank0/slack").mkdir(exist_ok=True)
    row = f'{{"step":{REPEAT},"global_rank":0,"device":"cpu","moments":[1],"extra_bytes":[512]}}\n'
    Path("run/rank0/slack/000000000.jsonl").write_text(row)
    with pytest.warns(MemcallbacksWarning, match="damaged"):
        assert run.ops(step=REPEAT, categories=True).filter(like="_bytes").isna().all(axis=None)
        for question in (run.tensors, run.modules, run.plot):
            with pytest.raises(FormatError, match=f"Ask for step {TWIN}"):
                question(step=REPEAT)


def test_without_storages_nothing_is_predicted(whole):
    run, larger = without(whole, "storages/*"), track("larger", 128)
    with pytest.warns(MemcallbacksWarning, match="damaged"):
        with pytest.raises(FormatError, match="lost its storages"):
            memcallbacks.max_batch_size({64: run, 128: larger}, "1GiB")
        with pytest.raises(FormatError, match="lost its storages"):
            memcallbacks.plan_split(run, 2)


def test_without_its_ops_a_step_is_not_traced(whole):
    run = without(whole, f"ops/*{TWIN}.parquet")
    with pytest.warns(MemcallbacksWarning, match=f"ops is damaged .*step {TWIN} is missing"):
        assert list(run.steps()["traced"]) == [True, True, False, False]
        assert run.steps()["same_as_step"].isna().all()
        for step in (TWIN, REPEAT):
            with pytest.raises(UsageError, match=r"was not traced\. Traced steps: 0-1"):
                run.tensors(step=step)


def test_without_ops_the_peak_keeps_its_place(whole):
    with pytest.warns(MemcallbacksWarning, match="step 0-2 is missing"):
        peak = without(whole, "ops/*").peak()
    assert (peak.peak_bytes, peak.op) == (whole.peak().peak_bytes, whole.peak().op)


def test_with_unreadable_ops_the_peak_keeps_its_place(whole):
    run = without(whole, "nothing")
    for path in Path("run/rank0/ops").iterdir():
        path.write_bytes(b"garbage")
    with pytest.warns(MemcallbacksWarning, match="damaged"):
        assert (run.peak().op, whole.peak().op is None) == (whole.peak().op, False)


def test_without_storages_a_comparison_has_no_sizes_of_modules(whole):
    with pytest.warns(MemcallbacksWarning, match="damaged"):
        modules = memcallbacks.compare(whole, without(whole, "storages/*")).modules
    assert modules["a_parameter_bytes"].max() == 2 * 65 * 64 * 4
    assert modules["b_parameter_bytes"].isna().all()


@pytest.mark.parametrize("files", ["storages/*", "ops/*", f"ops/*{TWIN}.parquet"])
def test_every_command_warns_and_succeeds(whole, capsys, files):
    without(whole, files)
    lines = ["summary run", "summary run --json", "report run", "compare run run", "check run --no-leaks"]
    lines += [f"export run -o {output}" for output in ("a.json", "a.trace.json", "a -f csv", "a -f parquet")]
    for line in lines:
        status, errors = main(line.split()), capsys.readouterr().err
        assert status == 0 and errors.startswith("memcallbacks: warning: "), (line, errors)
