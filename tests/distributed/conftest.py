"""Starting ranks is dear, so each job script runs many scenarios once, and the tests read what it stored."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import memcallbacks
from tests.support import ROOT, assert_warned


class Job:
    def __init__(self, folder, output):
        self.folder, self.output = folder, output

    def run(self, name):
        return memcallbacks.load(self.folder / name)

    def facts(self, name, rank=0):
        return json.loads((self.folder / f"{name}.{rank}.json").read_text())


@pytest.fixture(scope="session")
def port():
    """A port that stays reserved until the tests end. Torch can listen on it, as both sockets allow reuse."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield str(reserved.getsockname()[1])


@pytest.fixture(scope="session")
def launch(tmp_path_factory, port):
    def launch(script, *arguments, torchrun=False):
        folder = tmp_path_factory.mktemp(script)
        (folder / "tmp").mkdir()
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command = [*launcher, f"--master-port={port}"] if torchrun else []
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "CUDA_VISIBLE_DEVICES": "",
            "TMPDIR": str(folder / "tmp"),
        }
        result = subprocess.run(
            [sys.executable, *command, str(Path(__file__).parent / "jobs" / f"{script}.py"), *arguments],
            cwd=folder,
            env=os.environ | env,
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert_warned(result.stderr)
        return Job(folder, result.stdout + result.stderr)

    return launch


@pytest.fixture(scope="session")
def plain(launch):
    return launch("plain", torchrun=True)


@pytest.fixture(scope="session")
def in_subprocesses(launch):
    return launch("lightning_subprocess")


@pytest.fixture(scope="session")
def spawned(launch):
    return launch("lightning_spawn")
