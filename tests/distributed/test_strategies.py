"""The right answers under each strategy, with and without activation checkpointing."""

import pytest
import torch

from tests.distributed.models import BATCH, BLOCK_BYTES, BLOCKS, HIDDEN, LAYERS, MODEL_BYTES, MODULES

PLAIN = [("plain", strategy) for strategy in ("ddp", "fsdp1", "fsdp2")]
SETUPS = [*PLAIN, ("in_subprocesses", "ddp"), ("in_subprocesses", "fsdp2"), ("spawned", "ddp")]
CHECKPOINTED = [(*setup, "wrapper") for setup in SETUPS]
CHECKPOINTED += [(*setup, mode) for setup in PLAIN for mode in ("reentrant", "nonreentrant")]
ALL = [*((*setup, "none") for setup in SETUPS), *CHECKPOINTED, ("plain", "fsdp1_orig", "none")]

everywhere = pytest.mark.parametrize(("job", "strategy", "checkpointing"), ALL, indirect=["job"])
checkpointed = pytest.mark.parametrize(("job", "strategy", "checkpointing"), CHECKPOINTED, indirect=["job"])


@pytest.fixture
def job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run(job, strategy, checkpointing):
    return job.run(f"{strategy}-{checkpointing}")


def sizes(run, at, step=2, rank=0):
    table = run.breakdown(at, step=step, global_rank=rank)
    return dict(zip(table["category"], table["size_bytes"], strict=True))


@everywhere
@pytest.mark.parametrize("rank", [0, 1])
def test_state_at_rest_is_the_local_share(run, strategy, checkpointing, rank):
    share = MODEL_BYTES if strategy == "ddp" else MODEL_BYTES // 2  # all sizes are even: there is no padding
    at_rest = sizes(run, "end", rank=rank)
    assert at_rest["parameter"] == share
    assert at_rest["gradient"] == share
    assert (
        2 * share < at_rest["optimizer"] <= 2 * share + 4 * (4 * BLOCKS + 2)
    )  # and a counter for each tensor


@everywhere
def test_the_rank_with_the_larger_batch_is_reported(run, strategy, checkpointing):
    assert run.status == {0: "finished", 1: "finished"}
    assert run.peak().global_rank == 1
    assert "rank 1" in str(run.peak())
    assert run.peak(global_rank=0).peak_bytes < run.peak().peak_bytes
    assert set(run.top_ops()["global_rank"]) == {1}


@everywhere
def test_modules_have_the_names_that_the_user_gave(run, strategy, checkpointing):
    assert set(run.modules()["module"]) == MODULES
    assert not run.tensors()["tensor"].dropna().str.contains("module").any()


@everywhere
def test_backward_ops_belong_to_the_layer_that_made_their_node(run, strategy, checkpointing):
    ops = run.ops(step=2, global_rank=0)
    products = ops[(ops["phase"] == "backward") & (ops["op"] == "aten::mm")]
    linear = ["head", *(f"blocks.{n}.{layer}" for n in reversed(range(BLOCKS)) for layer in ("down", "up"))]
    assert products["module"].tolist() == [name for name in linear for _ in ("input", "weight")]


@everywhere
def test_weights_equal_an_unwatched_runs(job, strategy, checkpointing):
    name = f"{strategy}-{checkpointing}"
    for rank in (0, 1):
        facts = job.facts(name, rank)
        assert (
            facts["same_weights"]
            if "same_weights" in facts
            else facts == job.facts(f"{name}-unwatched", rank)
        )


@everywhere
def test_communication_buffers(run, strategy, checkpointing):
    if strategy == "ddp":  # the buckets hold every gradient, from before the first step
        assert sizes(run, "start", step=0)["communication"] == MODEL_BYTES
        assert sizes(run, "end")["communication"] == MODEL_BYTES
        return
    ops = run.ops(step=2, global_rank=0)
    for block in range(BLOCKS):  # while a block computes, all of its weights are gathered
        index = ops[ops["label"] == f"blocks.{block}.up.forward.linear_1"]["op_index"].item()
        assert sizes(run, index)["communication"] >= BLOCK_BYTES
        assert sizes(run, index)["parameter"] == MODEL_BYTES // 2


@everywhere
def test_every_storage_of_the_model_is_named(run, strategy, checkpointing):
    """`other` takes what is left of the level, so it must stay what earlier scenarios left in the process."""
    step, unrelated = run.steps(global_rank=1).iloc[2], sizes(run, "start", step=0, rank=1)["other"]
    for at, level in (("start", step.start_bytes), ("peak", step.peak_bytes), ("end", step.allocated_bytes)):
        at_moment = sizes(run, at, rank=1)
        assert sum(at_moment.values()) == level
        assert 0 <= at_moment["other"] - unrelated <= 64  # Lightning keeps a few scalars, such as our metrics


@checkpointed
def test_checkpointing_drops_the_hidden_activations(job, run, strategy, checkpointing):
    def kept(run):
        ops = run.ops(step=2, global_rank=0)
        return sizes(run, ops[ops["label"] == "head.forward.linear_1"]["op_index"].item())["activation"]

    hidden = 4 * BATCH[0] * HIDDEN  # GELU saves its input, and the layer after it GELU's output
    saving = kept(job.run(f"{strategy}-none")) - kept(run)
    # Checkpointing keeps the random state instead.
    assert BLOCKS * (2 * hidden - torch.get_rng_state().nbytes) <= saving <= BLOCKS * 2 * hidden


@checkpointed
def test_the_second_forward_is_recompute(job, run, strategy, checkpointing):
    ops = run.ops(step=2, global_rank=0)
    again = ops[(ops["phase"] == "recompute") & ops["op"].isin(["aten::linear", "aten::gelu"])]
    assert sorted(again["module"]) == sorted(LAYERS)
    assert "recompute" not in set(job.run(f"{strategy}-none").ops()["phase"])


def test_gradients_that_are_views_of_a_bucket_count_once(plain):
    at_rest = sizes(plain.run("ddp_view-none"), "end")
    assert (at_rest["communication"], at_rest.get("gradient", 0)) == (MODEL_BYTES, 0)


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp1_orig", "fsdp2"])
def test_a_units_shards_belong_to_that_unit(plain, strategy):
    run = plain.run(f"{strategy}-none")
    assert run.modules(step=2).set_index("module").loc["blocks.0", "parameter_bytes"] == BLOCK_BYTES // 2
    gradients = run.tensors("end", step=2).query("category == 'gradient'").set_index("module")["size_bytes"]
    assert gradients["blocks.0"] == gradients["blocks.1"] == BLOCK_BYTES // 2


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2"])
def test_shards_are_named_when_gradients_are_zeroed_within_the_step(plain, strategy):
    run = plain.run(f"{strategy}-mixed")
    ops = run.ops(step=1, global_rank=0)
    last_update = ops[ops["phase"] == "optimizer"]["op_index"].max()
    assert sizes(run, last_update, step=1)["gradient"] == MODEL_BYTES // 2


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2"])
def test_a_unit_that_is_left_gathered_does_not_count_as_parameters(plain, strategy):
    run, head = plain.run(f"{strategy}-mixed"), MODEL_BYTES - BLOCKS * BLOCK_BYTES
    for step in (0, 3):  # one was gathered before the tracker began, and one under it
        assert sizes(run, "start", step)["parameter"] == MODEL_BYTES // 2
        assert sizes(run, "start", step)["communication"] >= head
    # Training resizes the first to nothing, and it must leave the level. The rest is earlier scenarios'.
    assert sizes(run, "end", 1).get("other", 0) == sizes(run, "start", 0).get("other", 0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_level_does_not_drift_as_gloo_frees_blocks_on_its_own_threads(plain, strategy, rank):
    run = plain.run(f"{strategy}-long")
    steps = run.steps(global_rank=rank)
    # Weights are there at the start, and DDP's buckets. Gradients and two moments join them, with counters.
    share, tensors = {"ddp": (1, 10), "fsdp1": (0.5, 3), "fsdp2": (0.5, 10)}[strategy]
    at_rest = steps["start_bytes"][0] + 3 * share * MODEL_BYTES + 4 * tensors
    # Now and then one of gloo's threads still holds a buffer as a step ends.
    assert steps["allocated_bytes"].head(20).min() == steps["allocated_bytes"].tail(20).min() == at_rest
    assert steps["peak_exact"].all()
