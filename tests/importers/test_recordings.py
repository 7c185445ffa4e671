"""Public recordings from real GPUs, against figures that a separate script computed from the files."""

import pytest

import memcallbacks
from tests.support import ROOT

FOLDER = ROOT.parent / "shared" / "recordings"

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the public recordings are not here")


def allocated_in_all(run):
    """In these files no op frees a workspace and then takes another, so this sums all allocations."""
    return run.ops()[["alloc_bytes", "workspace_bytes"]].sum().sum()


def test_ddp_on_a_v100():
    run = memcallbacks.load(FOLDER / "ddp_v100_rank1.trace.json.gz")
    steps, ops, peak = run.steps(), run.ops(), run.peak()
    assert set(zip(steps["global_rank"], steps["device"], strict=True)) == {(1, "cuda:1")}
    assert list(steps["start_bytes"]) == list(steps["allocated_bytes"]) == [4_096_614_400] * 5
    assert list(steps["peak_bytes"]) == [6_629_508_096] * 5
    assert (peak.step, peak.phase, peak.op) == (0, "backward", "aten::clone")
    assert ops.loc[ops["peak_bytes"].idxmax(), "alloc_bytes"] == 98_566_144
    assert set(ops["reserved_bytes"].dropna()) == {12_782_141_440}
    assert ops["active_bytes"].isna().all()
    assert allocated_in_all(run) == 52_469_120_000
    assert run.tensors()["size_bytes"].sum() == 6_629_508_096
    assert set(ops.query("phase == 'optimizer'")["op"]) == {"aten::add_"}


def test_normalisation_layers_on_an_mi300():
    run = memcallbacks.load(FOLDER / "norm_mi300_rocm.trace.json.gz")
    columns = ["device", "start_bytes", "allocated_bytes", "peak_bytes", "reserved_bytes"]
    assert run.steps()[columns].to_numpy().tolist() == [["cuda:0", 665_600, 1_852_416, 8_154_624, 8_388_608]]
    assert run.peak().op == "aten::mse_loss"
    assert allocated_in_all(run) == 39_791_616
    backward = run.ops().query("op == 'aten::native_layer_norm_backward'")
    assert all("LayerNorm" in module for module in backward["module"]) and len(backward)


@pytest.mark.parametrize(
    ("name", "allocated", "requested", "reserved", "peak"),
    [
        ("lm_train_step", 6_838_108_672, 6_829_260_804, 12_660_506_624, 12_426_629_128),
        ("tiny_segments", 31_719_936, 31_719_428, 3_781_165_056, 3_249_143_816),
    ],
)
def test_snapshots(name, allocated, requested, reserved, peak):
    run = memcallbacks.load(FOLDER / f"{name}.snapshot.pickle")
    ((_, step),) = run.steps().iterrows()
    assert (step["allocated_bytes"], step["reserved_bytes"], step["peak_bytes"]) == (
        requested,
        reserved,
        peak,
    )
    assert step["allocated_bytes"] + step["rounding_bytes"] == allocated
    assert run.tensors()["size_bytes"].sum() == peak
    assert (run.ops()["active_bytes"] == run.ops()["allocated_bytes"]).all()  # neither has a deferred free
    assert "requested" in run.summary()


def test_the_two_cublas_workspaces_of_a_snapshot():
    run = memcallbacks.load(FOLDER / "tiny_segments.snapshot.pickle")
    assert list(run.tensors("end").query("category == 'workspace'")["size_bytes"]) == [8_519_680] * 2
    assert run.steps()["start_reserved_bytes"].item() == 0


def test_a_snapshots_adam_state_is_twice_its_gradients():
    run = memcallbacks.load(FOLDER / "lm_train_step.snapshot.pickle")
    sizes = run.breakdown("end").set_index("category")["size_bytes"]
    assert sizes["optimizer"] == pytest.approx(2 * sizes["gradient"], rel=0.001)
    assert sizes["gradient"] > 10**9
