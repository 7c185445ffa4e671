"""DDP and FSDP: on two real ranks, and as one rank of torch's fake process group."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import memcallbacks
from memcallbacks import MemcallbacksWarning, MemoryTracker
from tests.gpu.tracking import DEVICE, SQUARE, by_category, empty, stack
from tests.support import run_python

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[0, 5], ids="rank{}".format)
def one_of_eight(request):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=request.param, world_size=8)
    yield
    dist.destroy_process_group()


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]))


def fsdp2(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cuda", (8,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def ddp(model):
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    wrapper = nn.parallel.DistributedDataParallel(model)
    wrapper.register_comm_hook(None, noop_hook)  # DDP cannot read the fake group's results
    return wrapper


@pytest.mark.usefixtures("one_of_eight")
@pytest.mark.parametrize(("wrap", "share"), [(ddp, 1), (fsdp1, 1 / 8), (fsdp2, 1 / 8)])
def test_one_rank_of_a_fake_group_is_a_run_of_its_own(wrap, share):
    model, batch, peaks = wrap(stack(4)), torch.ones(256, 256, device=DEVICE), []
    optimizer = torch.optim.AdamW(model.parameters())
    with MemoryTracker(model, optimizer, devices=[DEVICE]) as tracker:
        for _ in range(3):
            with tracker.step(batch=batch):
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
                peaks.append(torch.cuda.max_memory_allocated(DEVICE))
    run = tracker.results
    assert (run.status, run.missing_ranks) == ({0: "finished"}, [])
    assert list(run.steps()["peak_bytes"]) == list(run.ops().groupby("step")["peak_bytes"].max()) == peaks
    sizes, weights = by_category(run.breakdown("end", step=2)), 4 * SQUARE * share
    assert [sizes[name] for name in ("parameter", "gradient", "optimizer")] == [weights, weights, 2 * weights]
    assert sum(sizes.values()) == torch.cuda.memory_allocated(DEVICE)
    product = run.ops(step=2).query("op == 'aten::linear' and module == '2'")["op_index"].item()
    held = by_category(run.breakdown(product, step=2))["communication"]
    assert held == 4 * SQUARE if wrap is ddp else SQUARE <= held <= 2 * SQUARE  # a layer, and its buffer


def test_lightning_as_the_first_rank_of_a_fake_group():
    pytest.importorskip("lightning")
    script = """
        import torch
        from lightning.pytorch.plugins.environments import TorchElasticEnvironment
        from lightning.pytorch.strategies import FSDPStrategy
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from memcallbacks import MemoryTrackerCallback
        from tests.trainers import loader, module_class, trainer

        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        memory = MemoryTrackerCallback()
        strategy = FSDPStrategy(cluster_environment=TorchElasticEnvironment())
        options = {"accelerator": "cuda", "devices": 1, "num_nodes": 8, "max_epochs": 1}
        trainer(memory, strategy=strategy, **options).fit(module_class()(), loader(3 * 8))
        assert (len(memory.results.steps()), memory.results.missing_ranks) == (3, [])
    """
    run_python(script, env={"RANK": "0", "GROUP_RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8"})


def test_a_store_that_does_not_work_leaves_each_rank_a_run_of_its_own(one_of_eight, monkeypatch):
    monkeypatch.setattr(dist, "get_backend", lambda: "custom")  # the store is still the fake group's
    with pytest.warns(MemcallbacksWarning, match="store does not work"), MemoryTracker() as tracker:
        empty(512)
    assert list(tracker.results.steps(device=DEVICE)["global_rank"]) == [dist.get_rank()]


TWO_RANKS = """
    import json, sys, torch
    from pathlib import Path
    import lightning as L
    from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
    from memcallbacks import MemoryTrackerCallback
    from tests.gpu.tracking import stack
    from tests.trainers import trainer

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = stack(4, device="cpu")

        def training_step(self, batch):
            return self.layers(batch.repeat(1 + self.global_rank, 1)).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Peaks(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            peaks.append(torch.cuda.max_memory_allocated())

        def on_train_end(self, trainer, _):
            Path(f"{trainer.global_rank}.json").write_text(json.dumps(peaks))

        def teardown(self, trainer, *_, **__):
            trainer.strategy.barrier()

    # Over NCCL, the simulation passes no data between ranks.
    peaks, options = [], {"process_group_backend": "gloo"}
    fsdp = {"auto_wrap_policy": {torch.nn.Linear}}
    strategy = DDPStrategy(**options) if sys.argv[1] == "ddp" else FSDPStrategy(**options, **fsdp)
    memory = MemoryTrackerCallback(dirpath="run")
    fit = trainer(Peaks(), memory, accelerator="cuda", devices=2, strategy=strategy, max_epochs=1).fit
    fit(Module(), torch.utils.data.DataLoader(torch.ones(6 * 256, 256), batch_size=256))
"""


@pytest.mark.usefixtures("second_device")
@pytest.mark.parametrize(("strategy", "share"), [("ddp", 1), ("fsdp", 1 / 2)])
def test_each_of_lightnings_ranks_has_its_own_device_and_peaks(strategy, share):
    pytest.importorskip("lightning")
    run_python(TWO_RANKS, strategy)
    run = memcallbacks.load("run")
    for rank in (0, 1):
        steps = run.steps(global_rank=rank)
        assert set(steps["device"]) == {f"cuda:{rank}"}
        assert list(steps["peak_bytes"]) == json.loads(Path(f"{rank}.json").read_text())
        sizes = by_category(run.breakdown("end", step=2, global_rank=rank))
        assert [sizes["parameter"], sizes["optimizer"]] == [n * SQUARE * share for n in (4, 8)]
    assert run.peak().global_rank == 1
