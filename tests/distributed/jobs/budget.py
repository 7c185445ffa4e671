"""Fits with a budget and without, under torchrun. The two ranks' batches differ in length."""

import hashlib
import os

import torch.distributed as dist
from lightning.pytorch import strategies
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from memcallbacks import BudgetError, MemoryTracker
from tests.budget.fits import FITS, Speller, adapters, batches, fastai_fit, lightning_fit, transformers_fit
from tests.clock import FakeClock
from tests.distributed.models import tell
from tests.planning.harness import as_bytes, seed_all
from tests.support import HAS_CPU_FSDP2, HAS_TORCHSCRIPT, MIB, hide_heap

RANK = int(os.environ["RANK"])
LENGTHS = [[64, 48, 64, 128], [48, 96, 64, 64]][RANK]
BUDGET = 11 * MIB // 4


class Sharded(Speller):
    def configure_model(self):
        for unit in (*self.net[1:-1], self.net):
            fully_shard(unit, mesh=self.mesh())

    def mesh(self):
        return self.device_mesh["data_parallel"]

    def validation_step(self, batch):
        self.net(batch)  # it leaves the outermost unit gathered

    def val_dataloader(self):
        return DataLoader(batches([8]), batch_size=None)


class Deferring(Sharded):
    def on_train_batch_start(self, batch, batch_idx):
        self.net.set_requires_gradient_sync(batch_idx % 2 == 1)


class Hybrid(Sharded):
    def mesh(self):
        return self.device_mesh  # two replicas of one shard

    def on_train_batch_start(self, batch, batch_idx):
        self.net.set_requires_all_reduce(batch_idx % 2 == 1)


def lightning(strategy, module=Speller, **options):
    options |= {"devices": 2, "use_distributed_sampler": False}
    return lambda callbacks: lightning_fit(callbacks, LENGTHS, model=module(), strategy=strategy(), **options)


def fsdp2():
    return strategies.ModelParallelStrategy(2, tensor_parallel_size=1)


def fastai(callbacks):
    from fastai.distributed import DistributedTrainer

    class OwnBatches(DistributedTrainer):
        def _wrap_dl(self, dl):
            return dl

    return fastai_fit([OwnBatches(sync_bn=False, cpu=True), *callbacks], LENGTHS, 2)


def train(make, *callbacks):
    model, fit, _ = make([*callbacks])
    seed_all()
    with MemoryTracker(trace="none") as tracker:
        fit()
    local = [getattr(each, "_local_tensor", each) for each in model.state_dict().values()]
    peak = tracker.results.peak(global_rank=RANK).peak_bytes
    return hashlib.sha256(b"".join(map(as_bytes, local))).hexdigest(), peak


SCENARIOS = {
    "ddp": lightning(strategies.DDPStrategy, accumulation=2),
    "static_graph": lightning(
        lambda: strategies.DDPStrategy(static_graph=True, gradient_as_bucket_view=True)
    ),
    "fsdp2": lightning(fsdp2, Sharded),
    "fsdp2_deferring": lightning(fsdp2, Deferring, accumulation=2),
    "fsdp2_hybrid": lightning(fsdp2, Hybrid, accumulation=2),
    "transformers": lambda callbacks: transformers_fit(callbacks, LENGTHS, 2, ddp_backend="gloo"),
}
adapters("transformers")
if HAS_TORCHSCRIPT:
    SCENARIOS["fastai"] = fastai
    adapters("fastai")
FakeClock().install()
hide_heap()
dist.init_process_group("gloo")
for name, make in SCENARIOS.items():
    if HAS_CPU_FSDP2 or "fsdp2" not in name:
        budget = adapters(name if name in FITS else "lightning").MemoryBudget(BUDGET)
        plain, kept = train(make), train(make, budget)
        tell(name, RANK, plain=plain, kept=kept, budget=BUDGET, recomputed=budget.plan.recomputed)

try:
    train(SCENARIOS["ddp"], adapters("lightning").MemoryBudget(MIB // 2))  # only rank 1 could meet it
except BudgetError as error:
    tell("refused", RANK, message=str(error))
dist.barrier()
os._exit(0)  # gloo's threads can abort an orderly exit
