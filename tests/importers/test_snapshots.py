import pytest

import memcallbacks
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
    assert run.tensors()[["op", "source", "size_bytes"]].to_numpy().tolist() == [
        [f"aten::{op}", f"/home/train.py:{line}", size]
        for op, line, size in (("ones", 3, 1000), ("add_", 11, 300), ("cat", 12, 200))
    ]


@pytest.mark.parametrize(
    ("path", "function", "category"),
    [
        ("torch/nn/modules/module.py", "_call_impl", "activation"),
        ("torch/nn/modules/module.py", "_apply", "parameter"),
        ("torch/nn/modules/linear.py", "__init__", "parameter"),
        ("torch/autograd/__init__.py", "backward", "gradient"),
        ("torch/optim/optimizer.py", "wrapper", "optimizer"),
        ("torch/utils/data/dataloader.py", "__init__", "other"),
    ],
)
def test_a_block_older_than_the_history_is_known_by_its_own_stack(path, function, category):
    snapshot = samples.snapshot()
    snapshot["segments"][0]["blocks"][0]["frames"][2] |= {"filename": path, "name": function}
    older = samples.load_snapshot(snapshot).tensors("start")
    assert older[["category", "source", "size_bytes"]].to_numpy().tolist() == [
        [category, "/home/train.py:3", 1000]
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


def failure(size, line, time_us=10**15):
    return {
        "action": "oom",
        "size": size,
        "device_free": 77,
        "time_us": time_us,
        "frames": samples.frames("mm", line),
    }


@pytest.mark.parametrize(
    ("position", "reserved", "alive"),
    [(2, 4 * MIB, [(5000, 10), (1000, 3)]), (7, 2 * MIB, [(1000, 3), (300, 11), (200, 12)])],
)
def test_a_failed_allocation_has_its_place_and_what_was_alive_then(position, reserved, alive):
    snapshot = samples.snapshot()
    snapshot["device_traces"][1].insert(position, failure(20 * MIB, 13))
    run = samples.load_snapshot(snapshot)
    for oom in (run.oom, memcallbacks.load(run.save("copy")).oom):
        assert (oom.device, oom.phase, oom.op, oom.source) == (
            "cuda:1",
            "forward",
            "aten::mm",
            "/home/train.py:13",
        )
        assert (oom.requested_bytes, oom.reserved_bytes, oom.free_bytes) == (20 * MIB, reserved, 77)
        assert oom.allocated_bytes == oom.breakdown["size_bytes"].sum() == sum(size for size, _ in alive)
        assert oom.tensors[["size_bytes", "source"]].to_numpy().tolist() == [
            [size, f"/home/train.py:{line}"] for size, line in alive
        ]
    assert "Out of memory on cuda:1" in run.summary()
    assert "oom" in set(run.findings()["kind"])


def test_of_several_failures_the_last_counts_whatever_its_device():
    snapshot = samples.snapshot()
    snapshot["device_traces"][0] += [failure(MIB, 1), failure(2 * MIB, 2, 10**15 + 900)]
    snapshot["device_traces"][1].append(failure(3 * MIB, 3, 10**15 + 800))
    run = samples.load_snapshot(snapshot)
    assert (run.oom.device, run.oom.requested_bytes) == ("cuda:0", 2 * MIB)
    assert "3 failed allocations; the last asked for 2.0 MiB" in " ".join(run.summary().split())
