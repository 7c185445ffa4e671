"""A recording opens from a URL, and from the folder that torch's handler fills."""

import json
import pickle
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch

import memcallbacks
from memcallbacks.errors import FormatError
from tests.importers import samples
from tests.reports.runs import write_run
from tests.support import MIB


def profile_into(folder, worker, **options):
    handler = torch.profiler.tensorboard_trace_handler(folder, worker, **options)
    with torch.profiler.profile(profile_memory=True, on_trace_ready=handler):
        torch.ones(MIB)


@pytest.mark.parametrize("use_gzip", [False, True])
def test_the_handlers_folder_opens_while_it_holds_one_trace(use_gzip):
    profile_into("logs", "first", use_gzip=use_gzip)
    assert memcallbacks.load("logs").ops()["alloc_bytes"].max() == 4 * MIB
    profile_into("logs", "second")
    with pytest.raises(FormatError, match=r"holds 2 profiler traces\. Pass one of them: .*first.*, .*second"):
        memcallbacks.load("logs")
    write_run("logs/memory")
    assert memcallbacks.load("logs").path.name == "memory"


@pytest.fixture
def site(monkeypatch):
    """The URL of the current folder."""
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_files_on_a_web_server(site):
    Path("trace.zst").write_bytes(samples.zstd(json.dumps(samples.trace()).encode()))
    Path("snapshot").write_bytes(pickle.dumps(samples.snapshot()))
    for name, peak in (("trace.zst", 16 * MIB), ("trace.zst?signature=1", 16 * MIB), ("snapshot", 6000)):
        run = memcallbacks.load(f"{site}/{name}")
        assert (run.path, run.peak().peak_bytes) == (f"{site}/{name}", peak)
    write_run("logs/run")
    assert memcallbacks.load(f"{site}/logs").peak().peak_bytes == 36 * MIB
    Path("page.html").write_text("<html>Sign in</html>")
    for name, cause in (("page.html", "holds no run"), ("typo.json", "does not exist")):
        with pytest.raises(FormatError, match=cause):
            memcallbacks.load(f"{site}/{name}")
