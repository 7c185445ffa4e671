"""A pytest plugin that gives `pytest -m gpu` its device: a real card if there is one, else simulated ones."""

import compileall
import os
import subprocess
import sys

import pytest
import torch

from memcallbacks import simulation
from memcallbacks.capture.native import build as native
from memcallbacks.simulation import build
from tests.support import ROOT

IS_SIMULATED = simulation.VARIABLE in os.environ
SIMULATED_CARDS = ("a100-80gb", 2)


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=["real", "simulated"], help="what `-m gpu` must run on")


def wants_only_gpu_tests(config):
    return config.option.markexpr.split()[:1] == ["gpu"]


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Start again on the simulated GPU if it is needed, since a process loads it only as it starts."""
    if config.option.gpu == "real" and (IS_SIMULATED or not torch.cuda.is_available()):
        raise pytest.UsageError("torch finds no real GPU. `make test` runs these tests on a simulated one.")
    if IS_SIMULATED or hasattr(config, "workerinput"):
        return None
    compile_if_stale()
    if wants_only_gpu_tests(config) and (config.option.gpu == "simulated" or not torch.cuda.is_available()):
        try:
            environment = simulation.environment(*SIMULATED_CARDS)
        except simulation.SimulationError as error:
            raise pytest.UsageError(error) from None
        return subprocess.call(
            [sys.executable, "-m", "pytest", *config.invocation_params.args], env=environment
        )
    return None


def compile_if_stale():
    """The checkout may not be installed, or its C may have been edited since."""
    for part, library in ((build, build.LIBRARIES / build.DRIVER), (native, native.HOME / native.LIBRARY)):
        edited = max(source.stat().st_mtime for source in part.SOURCES.iterdir())
        if not library.exists() or library.stat().st_mtime < edited:
            part.build()
    # Under PYTHONDONTWRITEBYTECODE, each of some hundred child processes would compile the package anew.
    compileall.compile_dir(ROOT / "memcallbacks", quiet=2)


def pytest_report_header(config):
    return f"GPU: {torch.cuda.get_device_name()}" if wants_only_gpu_tests(config) else None


def pytest_ignore_collect(collection_path, config):
    """Import only the files that have GPU tests. A machine with a card may lack what the others need."""
    if wants_only_gpu_tests(config):
        files = collection_path.rglob("*.py") if collection_path.is_dir() else [collection_path]
        if not any(b"mark.gpu" in file.read_bytes() for file in files):
            return True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; `pytest -m gpu` simulates one")
    if item.get_closest_marker("hardware") and IS_SIMULATED:
        pytest.skip("needs a real card")
