"""Loops of the user's own on two ranks, under torchrun."""

import gc
import os
import signal
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from memcallbacks import MemoryTracker
from tests.distributed.models import Net, batch_of, tell, weights_of
from tests.support import HAS_CPU_FSDP2, HAS_TORCHSCRIPT, hide_heap


def wrapped(strategy, checkpointing="none"):
    gc.collect()
    net = Net(checkpointing)
    if strategy.startswith("ddp"):
        return DistributedDataParallel(net, gradient_as_bucket_view=strategy == "ddp_view")
    if strategy == "fsdp2":
        for unit in (*net.blocks, net):
            fully_shard(unit, mesh=MESH)
        return net
    options = {"device_id": torch.device("cpu"), "use_orig_params": strategy == "fsdp1_orig"}
    for index, block in enumerate(net.blocks):
        net.blocks[index] = FullyShardedDataParallel(block, **options)
    return FullyShardedDataParallel(net, **options)


def train(model, optimizer, step, steps=3):
    for index in range(steps):
        with step():
            optimizer.zero_grad()
            model(batch_of(RANK, index)).square().mean().backward()
            optimizer.step()


def compare_with_unwatched(strategy, checkpointing):
    name, weights = f"{strategy}-{checkpointing}", []
    for watched in (False, True):
        model = wrapped(strategy, checkpointing)
        optimizer = torch.optim.AdamW(model.parameters())
        gc.collect()
        with MemoryTracker(model, optimizer, dirpath=name) if watched else nullcontext() as tracker:
            train(model, optimizer, tracker.step if watched else nullcontext)
        weights.append(weights_of(model))
        del model, optimizer
    tell(name, RANK, same_weights=weights[0] == weights[1])


def many_steps(strategy):
    model = wrapped(strategy)
    optimizer = torch.optim.AdamW(model.parameters())
    gc.collect()
    with MemoryTracker(model, optimizer, dirpath=f"{strategy}-long", trace=[30, 79]) as tracker:
        train(model, optimizer, tracker.step, steps=80)


def zero_last_and_evaluate(strategy):
    model = wrapped(strategy)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.no_grad():
        model(batch_of(RANK, 0))  # the root stays gathered, and is resized under the tracker
    gc.collect()
    with MemoryTracker(model, optimizer, dirpath=f"{strategy}-mixed", trace="all") as tracker:
        for index in range(2):
            with tracker.step():
                model(batch_of(RANK, index)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        for index in range(2):
            with tracker.step("val"), torch.no_grad():
                model(batch_of(RANK, index))


def uneven_inputs():
    model = wrapped("ddp")
    optimizer = torch.optim.AdamW(model.parameters())
    with Join([model]), MemoryTracker(model, optimizer, dirpath="uneven", trace=[1]) as tracker:
        train(model, optimizer, tracker.step, steps=2 + 3 * RANK)


def exception_on_one_rank():
    """No collective comes after the exception, so one of ours would hang."""
    tracker = MemoryTracker(dirpath="raises", trace="none")
    with suppress(KeyError), tracker:
        for index in range(4):
            with tracker.step():
                if (RANK, index) == (1, 1):
                    raise KeyError
    dist.barrier()
    with tracker, tracker.step():
        pass


def default_folders():
    for _ in range(2):
        with MemoryTracker(trace="none") as tracker:
            pass
    tell("default", RANK, path=tracker.results.path)


def own_disks():
    os.makedirs(f"nodes/{RANK}")
    os.chdir(f"nodes/{RANK}")
    with MemoryTracker(dirpath="memory") as tracker, tracker.step():
        torch.empty(1000 * (RANK + 1))
    os.chdir("../..")


def killed_rank():
    """Rank 1 does its part in a child that is killed, or torchrun would end rank 0 too."""
    if RANK == 1 and (child := os.fork()):
        os.waitpid(child, 0)
        return
    with MemoryTracker(dirpath="killed", trace="none") as tracker:
        for index in range(5):
            with tracker.step():
                if (RANK, index) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)


def fake_move_to_gpu(tensor):
    """fastai moves the indices that it broadcasts to a GPU, whatever the backend."""
    return tensor


def fastai_learner():
    from fastai.basics import DataLoaders, Learner, MSELossFlat, TfmdDL
    from fastai.distributed import DistributedTrainer  # noqa: F401 - this gives Learner its distrib_ctx

    from memcallbacks.fastai import MemoryTrackerCallback

    torch.Tensor.cuda = fake_move_to_gpu
    pairs = [(row, row[:4]) for row in batch_of(0, 0)[:32]]
    loaders = DataLoaders(*(TfmdDL(pairs, bs=8, num_workers=0) for _ in range(2)), device="cpu")
    memory = MemoryTrackerCallback()
    learn = Learner(loaders, Net(), loss_func=MSELossFlat(), cbs=memory, path=Path("fastai"))
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(2)
    tell("fastai", RANK, path=memory.results.path)


hide_heap()
dist.init_process_group("gloo")
RANK, MESH = dist.get_rank(), init_device_mesh("cpu", (2,))
SHARDED = ("fsdp1", "fsdp2") if HAS_CPU_FSDP2 else ("fsdp1",)
for strategy in ("ddp", *SHARDED):
    for checkpointing in ("none", "reentrant", "nonreentrant", "wrapper"):
        compare_with_unwatched(strategy, checkpointing)
    many_steps(strategy)
for strategy in ("ddp_view", "fsdp1_orig"):
    compare_with_unwatched(strategy, "none")
for strategy in SHARDED:
    zero_last_and_evaluate(strategy)
for scenario in (uneven_inputs, exception_on_one_rank, default_folders, own_disks, killed_rank):
    scenario()
    dist.barrier()
os.environ["ACCELERATE_USE_CPU"] = "true"
if HAS_TORCHSCRIPT:
    fastai_learner()
