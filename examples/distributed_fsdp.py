"""DDP beside FSDP, with and without activation checkpointing, on two CPU processes.

It starts its own ranks. In a job of yours, `torchrun` does that, and the tracking code stays the same.
"""

import gc
import os
import sys
from pathlib import Path

import pandas as pd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import memcallbacks

VARIANTS = ("ddp", "fsdp", "fsdp_checkpointed")


def build(variant: str) -> nn.Module:
    blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6)]
    model = nn.Sequential(*(map(checkpoint_wrapper, blocks) if variant == "fsdp_checkpointed" else blocks))
    if variant == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    return model


def train(variant: str, rank: int) -> memcallbacks.Run:
    model = build(variant)
    optimizer = torch.optim.AdamW(model.parameters())
    with memcallbacks.MemoryTracker(model, optimizer, dirpath=f"memory_logs/{variant}") as tracker:
        for _ in range(2):
            with tracker.step():
                optimizer.zero_grad()
                model(torch.randn(256 * (rank + 1), 256)).square().mean().backward()  # rank 1 has more to do
                optimizer.step()
    return tracker.results


def main(rank: int, meeting_place: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=2)
    runs = {}
    for variant in VARIANTS:
        gc.collect()  # the last variant's tensors
        runs[variant] = train(variant, rank)
    dist.barrier()  # the tracker never waits for other ranks, so wait before reading theirs
    if rank == 0:
        sizes = {name: run.breakdown().set_index("category")["size_bytes"] for name, run in runs.items()}
        print("MiB at the peak\n", (pd.DataFrame(sizes) / 2**20).round(1), "\n")
        for name, run in runs.items():
            print(f"{name}: {run.peak()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    meeting = Path(f"ranks-{os.getpid()}").absolute()
    torch.multiprocessing.start_processes(
        main, (meeting.as_uri(),), nprocs=2, start_method="fork" if sys.platform == "linux" else "spawn"
    )
    meeting.unlink(missing_ok=True)
