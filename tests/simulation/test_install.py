"""Building the simulation and the recorder, and asking for one that is not there."""

import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from memcallbacks import simulation
from memcallbacks.errors import UsageError
from memcallbacks.simulation import SimulationError, build
from tests.simulation.children import printed
from tests.support import ROOT


def install_wheel(**variables):
    """Build a wheel as pip does, and unpack it in a folder with a space in its name."""
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, capture_output=True)
    (wheel,) = Path().glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site packages")
    return wheel.name


ASK = """
    import json, subprocess, sys
    sys.path.insert(0, "site packages")
    from memcallbacks import simulation

    assert "site packages" in simulation.__file__
    code = "from torch import cuda; print(cuda.device_count(), cuda.get_device_name())"
    child = [sys.executable, "-c", code]
    try:
        answer = subprocess.check_output(child, env=simulation.environment("t4", 3), text=True)
    except simulation.SimulationError as error:
        answer = str(error)
    print(json.dumps(answer))
"""


ASK_FOR_THE_RECORDER = """
    import json, sys
    sys.path.insert(0, "site packages")
    from memcallbacks.capture.native import loading

    assert "site packages" in loading.__file__
    print(json.dumps(loading.problem()))
"""


def test_a_wheel_has_the_simulation_and_the_recorder():
    python = f"cp3{sys.version_info.minor}"
    assert install_wheel().endswith(f"-{python}-{python}-linux_x86_64.whl")
    assert printed(ASK_FOR_THE_RECORDER) is None
    assert printed(ASK) == "3 Tesla T4 (simulated)\n"


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-cc", "no C compiler named `no-such-cc`"), ("cc --no-such-flag", "--no-such-flag")],
)
def test_a_wheel_is_built_without_them_where_they_cannot_be_compiled(compiler, reason):
    assert install_wheel(CC=compiler).endswith("-py3-none-any.whl")
    assert reason in printed(ASK)
    assert reason in printed(ASK_FOR_THE_RECORDER)


def test_without_pythons_headers_a_wheel_has_the_simulation_for_any_python():
    assert install_wheel(CC="cc -DPy_PYTHON_H").endswith("-py3-none-linux_x86_64.whl")
    assert "could not compile it" in printed(ASK_FOR_THE_RECORDER)


def test_another_platform_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(build, "LIBRARIES", tmp_path)
    build.build(tmp_path)
    with pytest.raises(SimulationError, match="needs Linux on x86-64, and this is Darwin"):
        simulation.environment("t4")


@pytest.mark.parametrize(("version", "cuda"), [("2.9.0+cpu", None), ("2.6.0+cu118", "11.8")])
def test_a_torch_that_it_cannot_serve_is_named(monkeypatch, tmp_path, version, cuda):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"__version__, cuda = {version!r}, {cuda!r}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(SimulationError) as caught:
        simulation.environment("t4")
    assert f"CUDA 12 or 13, and torch {version} is installed. PyPI's for Linux is one" in str(caught.value)


@pytest.mark.parametrize(("card", "count", "message"), [("a100", 1, "'a100'.*a100-40gb"), ("t4", 0, "not 0")])
def test_a_bad_card_or_count_is_named(card, count, message):
    with pytest.raises(UsageError, match=message):
        simulation.environment(card, count)


def test_only_a_child_that_asked_for_it_loads_it():
    script = """
        import json, os, sys, torch
        from memcallbacks import MemoryTracker, simulation

        before = dict(os.environ)
        simulation.environment("t4")
        assert before == dict(os.environ)
        with MemoryTracker(verbose=False):
            torch.ones(8).sum()
        print(json.dumps(str(simulation.build.LIBRARIES) in open("/proc/self/maps").read()))
    """
    assert printed(script) is False
    assert printed(script, env=simulation.environment("t4")) is True


def test_the_gpu_tests_need_only_pytest_and_the_packages_dependencies():
    """The machine with a card may have no pip. A test that needs more is skipped there."""
    extras = "lightning pytorch_lightning fastai hypothesis torchvision transformers sklearn playwright"
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({extras.split()}))")
    variables = os.environ | {"PYTHONPATH": str(Path.cwd()), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-k", "test_frameworks or test_nvtx or test_oom"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed, " in done.stdout
