"""Choosing an engine, the recorder's trial in a child, and what happens where it cannot run."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import memcallbacks
from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.capture.native import build, loading
from tests.support import ROOT, run_python


@pytest.fixture
def unloaded(monkeypatch, tmp_path):
    """As in a new process, on a torch that we have not tested, and with no verdict on it."""
    monkeypatch.delenv("MEMCALLBACKS_ENGINE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "TESTED", set())
    loading._load.cache_clear()
    yield
    loading._load.cache_clear()


def tracked(**options):
    with MemoryTracker(**options) as tracker:
        torch.ones(1000, dtype=torch.uint8)
    assert tracker.results.top_ops().alloc_bytes[0] == 1000
    return tracker.results


@pytest.mark.parametrize(
    ("default", "option", "expected"),
    [("", "auto", "native"), ("profiler", "auto", "profiler"), ("profiler", "native", "native")],
)
def test_the_option_wins_over_the_environment(monkeypatch, default, option, expected):
    monkeypatch.setenv("MEMCALLBACKS_ENGINE", default)
    run = tracked(engine=option)
    assert run.engine == memcallbacks.load(run.path).engine == expected


def test_an_old_run_was_made_by_the_profiler_and_an_import_by_none():
    assert memcallbacks.load(ROOT / "tests/store/stored/run_v1").engine == "profiler"
    with torch.profiler.profile(profile_memory=True) as theirs:
        torch.ones(1000)
    theirs.export_chrome_trace("trace.json")
    imported = memcallbacks.load("trace.json")
    assert (imported.engine, imported.steps().peak_op[0]) == (None, "aten::ones")
    assert MemoryTracker().results.engine is None


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ENGINE", "kineto"),
        ("RECORDER_MEMORY", "lots"),
        ("RECORDER_MEMORY", "64"),
        ("RECORDER_MEMORY", "9TiB"),
    ],
)
def test_a_bad_variable_is_named_in_the_constructor(monkeypatch, variable, value):
    monkeypatch.setenv(f"MEMCALLBACKS_{variable}", value)
    with pytest.raises(ValueError, match=f"MEMCALLBACKS_{variable}='{value}' is not valid"):
        MemoryTracker()


def test_an_untested_torch_is_tried_in_a_child_once(unloaded, monkeypatch):
    children, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: children.append(a) or run(*a, **k))
    for _ in range(2):
        loading._load.cache_clear()
        assert tracked().engine == "native"
    assert len(children) == 1


def test_a_child_that_is_killed_leaves_no_verdict(unloaded, monkeypatch):
    monkeypatch.setattr(loading, "_TRIAL", "import os; os.kill(os.getpid(), 9)")
    with pytest.warns(MemcallbacksWarning, match="stopped by signal 9"):
        assert tracked().engine == "profiler"
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        (
            "const IValue *inputs;",
            "void *newer, *newest; const IValue *inputs;",
            "lays out its record functions",
        ),
        ("*keyword_inputs[7]", "*keyword_inputs[8]", "lays out its record functions"),
        ("void *methods, *references;", "void *methods;", "it crashed with signal"),
    ],
)
def test_a_wrong_guess_at_torchs_layout_ends_in_the_child(right, wrong, reason, tmp_path):
    """A changed recorder stands in for a torch that has changed."""
    home = shutil.copytree(ROOT / "memcallbacks", tmp_path / "memcallbacks") / "capture/native"
    source = (home / "src/torch.c").read_text()
    assert right in source
    (home / "src/torch.c").write_text(source.replace(right, wrong))
    subprocess.run([sys.executable, home / "build.py"], check=True)
    script = """
        import json, torch
        from memcallbacks import MemoryTracker
        from memcallbacks.capture.native import loading

        loading.TESTED.clear()
        with MemoryTracker() as tracker:
            torch.cat([torch.ones(250)])
        print(json.dumps([tracker.results.engine, tracker.results.peak().op, tracker.results.summary()]))
    """
    variables = {"MEMCALLBACKS_ENGINE": "", "XDG_CACHE_HOME": str(tmp_path)}
    result = run_python(script, env=variables, warns=f"profiler stands in.*{reason}")
    engine, op, summary = json.loads(result.stdout)
    assert (engine, op) == ("profiler", "aten::cat")
    assert "Note: torch's profiler stands in for our recorder" in summary
    assert result.stderr.count("stands in") == 1


def test_where_it_was_not_built_native_raises_and_auto_says_why(unloaded, monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(build, "HOME", tmp_path)
    build.build(tmp_path)
    with pytest.raises(ValueError, match=r"'native' cannot run here.*this is Darwin"):
        MemoryTracker(engine="native")
    with pytest.warns(MemcallbacksWarning, match="stands in.*this is Darwin"):
        assert tracked().engine == "profiler"
    assert tracked(engine="profiler").engine == "profiler"


def test_loading_it_ignores_and_keeps_the_users_modes():
    run_python(
        """
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode
        from memcallbacks import MemoryTracker

        class Refusing(TorchDispatchMode):
            def __torch_dispatch__(self, *_, **__):
                raise AssertionError("an op ran under the user's mode")

        random, nodes = torch.get_rng_state(), torch.autograd._get_sequence_nr()
        with torch.inference_mode(), torch.device("meta"), Refusing():
            MemoryTracker(engine="native")
        assert torch.equal(random, torch.get_rng_state()) and nodes == torch.autograd._get_sequence_nr()
        """
    )
