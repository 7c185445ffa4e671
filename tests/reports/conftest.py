import pytest

import memcallbacks
from tests.reports.runs import write_run
from tests.support import ROOT


@pytest.fixture(scope="session")
def million_steps(tmp_path_factory):
    """With one spike, of 10 + 9 * 13 MiB."""
    folder = tmp_path_factory.mktemp("long") / "run"
    return memcallbacks.load(write_run(folder, steps=10**6, per_epoch=10**4, scales={654_321: 9}))


@pytest.fixture(scope="session")
def v100():
    path = ROOT.parent / "shared/recordings/ddp_v100_rank1.trace.json.gz"
    if not path.exists():
        pytest.skip("needs the V100 recording")
    return memcallbacks.load(path)


@pytest.fixture(params=["not begun", "no steps", "untraced", "no devices", "no ops"])
def bare_run(request):
    """Real runs with little or nothing in them."""
    import torch

    options = {"untraced": {"trace": "none"}, "no devices": {"devices": []}}.get(request.param, {})
    tracker = memcallbacks.MemoryTracker(dirpath="bare", **options)
    if request.param != "not begun":
        with tracker, tracker.epoch():
            for _ in range(0 if request.param == "no steps" else 3):
                with tracker.step():
                    if request.param != "no ops":
                        torch.ones(1000).sum()
    return tracker.results
