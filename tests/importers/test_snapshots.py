import pytest

from tests.importers import samples
from tests.support import MIB


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_levels_ops_and_sources_of_a_history_with_a_deferred_free(protocol):
    run = samples.load_snapshot(samples.snapshot(), protocol)
    columns = ["op", "allocated_bytes", "active_bytes", "reserved_bytes"]
    assert run.ops()[columns].to_numpy().tolist() == [
        ["aten::sum", 6000, 6000, 4 * MIB],
        ["(free)", 1000, 6000, 4 * MIB],
        ["aten::add_", 1300, 6300, 4 * MIB],
        ["aten::cat", 1500, 1500, 2 * MIB],
    ]
    assert list(run.ops()["source"].dropna()) == [f"/home/train.py:{line}" for line in (10, 11, 12)]
    step = run.steps().iloc[0]
    assert list(step[["device", "start_bytes", "start_reserved_bytes"]]) == ["cuda:1", 1000, 2 * MIB]
    assert list(step[["rounding_bytes", "inactive_split_bytes"]]) == [2048 - 1500, 2 * MIB - 2048]
    assert run.streams()[["stream", "size_bytes"]].to_numpy().tolist() == [[7, 5000], [0, 1000]]
    assert "requested bytes" in " ".join(run.summary().split())


def test_a_snapshot_without_history_shows_its_one_moment():
    run = samples.load_snapshot({"segments": samples.snapshot()["segments"], "device_traces": []})
    assert run.ops().empty
    assert not run.peak().exact
    assert run.tensors()[["tensor", "size_bytes"]].to_numpy().tolist() == [
        [f"made at /home/train.py:{line}", size] for line, size in ((3, 1000), (11, 300), (12, 200))
    ]


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_a_history_that_skips_one_kind_of_free_has_levels_but_no_active_bytes(skipped):
    snapshot = samples.snapshot()
    snapshot["device_traces"][1] = [e for e in snapshot["device_traces"][1] if e["action"] != skipped]
    run = samples.load_snapshot(snapshot)
    assert list(run.steps().iloc[0][["start_bytes", "allocated_bytes"]]) == [1000, 1500]
    assert run.ops()["active_bytes"].isna().all()


def test_python_stacks_alone_tell_forward_from_autograds_thread():
    snapshot = samples.snapshot()
    entries = snapshot["device_traces"][1]
    for entry in entries:
        entry["frames"] = entry["frames"][2:]
    entries[-1]["frames"] = []
    made = samples.load_snapshot(snapshot).ops().query("alloc_bytes > 0")
    assert list(made["phase"]) == ["forward", "forward", "backward"]
    assert list(made["alloc_bytes"]) == [5000, 300, 200]


def test_a_failed_allocation_is_mentioned():
    snapshot = samples.snapshot()
    snapshot["device_traces"][1].append({"action": "oom", "size": 20 * MIB, "device_free": 0, "stream": 0})
    assert "asked for 20.0 MiB" in " ".join(samples.load_snapshot(snapshot).summary().split())
