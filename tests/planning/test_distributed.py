"""Plans under DDP and FSDP2, on two real processes."""

import copy
import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from memcallbacks.errors import PlanError
from memcallbacks.planning.checkpoints import plan_checkpoints
from tests.clock import FakeClock
from tests.planning import models
from tests.planning.harness import as_bytes, peak_of, recompute
from tests.support import HAS_CPU_FSDP2, hide_heap, no_warning_of_ours


def make_model():
    torch.manual_seed(0)
    blocks = (nn.Sequential(models.stack(nn.Dropout, depth=2), nn.BatchNorm1d(32)) for _ in range(3))
    return nn.Sequential(*blocks, nn.Linear(32, 32))


def loss_of(model):
    return lambda batch: model(batch).square().mean()


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model[:3], model):
        fully_shard(module, mesh=mesh)
    return model


def trained(model, batch):
    """The weights and buffers after three steps, and how far the last step rose."""
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        loss_of(model)(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    rise = peak_of(step, start=0)
    tensors = model.state_dict().values()
    return [
        as_bytes(tensor.to_local() if hasattr(tensor, "to_local") else tensor) for tensor in tensors
    ], rise


def check_plan(wrap, level, batch):
    expected, plain_rise = trained(wrap(make_model()), batch)
    model = wrap(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    plan = plan_checkpoints(model, loss_of(model), batch, optimizer=optimizer, level=level)
    with plan.apply(model):
        state, rise = trained(model, batch)
    assert state == expected
    assert rise < 0.8 * plain_rise
    assert plain_rise - rise == pytest.approx(plan.baseline_peak_bytes - plan.predicted_peak_bytes, rel=0.02)


def check_refusals(batch):
    model = make_model()
    op_plan = plan_checkpoints(model, loss_of(model), batch, level="op")
    with recompute(model, ["0.1", "1.0"]):
        twin = sharded(copy.deepcopy(model))  # sharded after the plan was applied
    with pytest.raises(PlanError, match="across FSDP units"):
        twin(batch)
    sharded(model)
    with pytest.raises(PlanError, match="across FSDP units"):
        recompute(model, ["0", "1"])
    with pytest.raises(PlanError, match="across the FSDP units"):
        op_plan.apply(model)

    def talk(x):
        dist.all_reduce(torch.ones(1))
        return x.sin()

    model = models.stack(lambda: models.Lambda(talk))
    assert re.search(r"\*\.1.*: it talks to other ranks", str(plan_checkpoints(model, loss_of(model), batch)))


@no_warning_of_ours()
def check_all(rank):
    batch = torch.randn(2048, 32, generator=torch.Generator().manual_seed(rank))
    hide_heap()
    for level in ("module", "op"):
        for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
            check_plan(lambda model, options=options: DistributedDataParallel(model, **options), level, batch)
        if HAS_CPU_FSDP2:
            check_plan(sharded, level, batch)
    if HAS_CPU_FSDP2:
        check_refusals(batch)


def rank_main(rank, store):
    torch.set_num_threads(1)
    FakeClock().install()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    check_all(rank)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an orderly exit


def test_ddp_and_fsdp2_train_the_same_with_a_plan(tmp_path):
    torch.multiprocessing.spawn(rank_main, args=((tmp_path / "store").as_uri(),), nprocs=2)
