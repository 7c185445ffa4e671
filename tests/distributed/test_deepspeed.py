"""Categories and phases under DeepSpeed's ZeRO, with weights in 16 bits and AdamW."""

import os

import pytest

import memcallbacks
from memcallbacks import simulation
from tests.distributed.zero import BUCKET, LAYERS, RANKS, WEIGHTS
from tests.simulation.children import simulated
from tests.support import ROOT

DEEPSPEED = ROOT / ".deepspeed"
STATE = ("parameter", "gradient", "optimizer", "communication", "other")
stages = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.fixture(scope="module", autouse=True)
def deepspeed_for_children():
    if not DEEPSPEED.is_dir():
        outcome = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        outcome(f"DeepSpeed is not in {DEEPSPEED}; `make test` installs it there")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(DEEPSPEED), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def job(launch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        return launch("zero")


@pytest.fixture(params=["native", "profiler"])
def run(request, job, stage):
    run = job.run(f"{request.param}-{stage}")
    assert run.engine == request.param
    return run


def sizes(run, at):
    """The bytes of step 2 by category, to the KiB below: counters and norms are smaller."""
    table = run.breakdown(at, step=2).set_index("category")["size_bytes"]
    return {name: size // 1024 * 1024 for name, size in table.items() if name in STATE and size >= 1024}


def at_rest(stage, ranks=RANKS):
    """Master weights and two moments take 12 bytes. Only ZeRO 3 keeps its gradients and its bucket."""
    share = WEIGHTS // ranks
    if stage < 3:
        return {"parameter": 2 * WEIGHTS, "optimizer": 12 * share}
    return {
        "parameter": 2 * share,
        "optimizer": 12 * share,
        "gradient": 2 * share,
        "communication": 2 * BUCKET,
    }


def op_index(run, phase, op, which):
    ops = run.ops(step=2)
    return int(ops[(ops["phase"] == phase) & ops["op"].str.contains(op)]["op_index"].iloc[which])


@stages
def test_state_at_rest_is_the_ranks_share(run, stage):
    assert sizes(run, "end") == at_rest(stage)


@stages
def test_the_update_has_the_gradients_share_in_32_bits(run, stage):
    expected = at_rest(stage)
    expected["gradient"] = expected.get("gradient", 0) + 4 * WEIGHTS // RANKS
    assert sizes(run, op_index(run, "optimizer", "addcdiv", -1)) == expected


@pytest.mark.parametrize("stage", [1])
def test_zero_1_has_all_the_gradients_before_it_reduces_them(run, stage):
    expected = at_rest(stage) | {"communication": 2 * BUCKET, "gradient": 2 * WEIGHTS}
    assert sizes(run, op_index(run, "backward", "copy_", 0)) == expected


@pytest.mark.parametrize("stage", [2])
def test_zero_2_ends_backward_with_a_bucket_and_the_gradients_share(run, stage):
    expected = at_rest(stage) | {"communication": 2 * BUCKET, "gradient": 2 * WEIGHTS // RANKS}
    assert sizes(run, op_index(run, "backward", "copy_", -1)) == expected


@pytest.mark.parametrize("stage", [3])
def test_gathered_weights_are_communication(run):
    """So small a model stays gathered from forward until backward."""
    assert sizes(run, op_index(run, "forward", "sum", -1))["communication"] == 2 * BUCKET + 2 * WEIGHTS


@stages
def test_every_op_of_the_engine_has_its_phase_and_the_users_module(run):
    ops = run.ops(step=2)
    ops = ops[~ops["op"].str.startswith("(")]
    phases = ops["phase"][ops["phase"] != ops["phase"].shift()]
    assert list(phases) == ["other", "forward", "backward", "optimizer"]
    assert list(ops[ops["phase"] == "other"]["op"]) == ["aten::ones"]
    assert set(run.modules()["module"]) == {"", *map(str, range(LAYERS))}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("0", at_rest(0, ranks=1)),
        ("accumulating", at_rest(2) | {"gradient": 2 * WEIGHTS // RANKS}),
        ("persistent", at_rest(3) | {"communication": 2 * BUCKET + 2 * WEIGHTS}),
        # The weights are their own masters.
        ("fp32", {name: 2 * size for name, size in at_rest(3).items()} | {"optimizer": 8 * WEIGHTS // RANKS}),
    ],
)
def test_other_settings(job, name, expected):
    assert sizes(job.run(name), "end") == expected


@pytest.mark.skipif(bool(simulation.missing()), reason="needs the simulated GPU")
def test_lightnings_strategy_which_needs_a_gpu(port):
    script = """
        import torch
        import lightning as L
        from lightning.pytorch.strategies import DeepSpeedStrategy
        from memcallbacks import MemoryTrackerCallback
        from tests.distributed.zero import BUCKET, WIDTH, layers

        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = layers()

            def training_step(self, batch):
                return self.layers(batch).sum()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        for stage in (1, 2, 3):
            L.Trainer(
                strategy=DeepSpeedStrategy(stage=stage, reduce_bucket_size=BUCKET),
                callbacks=[MemoryTrackerCallback(dirpath=str(stage), verbose=False)],
                precision="bf16-true",
                max_epochs=1,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            ).fit(Lit(), torch.utils.data.DataLoader(torch.ones(3, WIDTH)))
        print("null")
    """
    simulated(script, DS_ACCELERATOR="cuda", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    for stage in (1, 2, 3):
        run = memcallbacks.load(str(stage))
        found = sizes(run, "end")
        found.pop("other", None)  # the earlier fits' tensors
        assert found == at_rest(stage, ranks=1)
        ops = run.ops(step=2)
        assert set(ops[ops["op"].str.contains("norm")]["phase"]) == {"optimizer"}
