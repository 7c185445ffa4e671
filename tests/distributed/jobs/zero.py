"""DeepSpeed on the CPU, as the first rank of torch's fake group. Gloo's threads would free buckets late."""

import os

import deepspeed
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from memcallbacks import MemoryTracker
from tests.distributed.zero import BUCKET, RANKS, WEIGHTS, WIDTH, layers
from tests.support import hide_heap


def train(name, stage, *, handed="engine", dtype=torch.bfloat16, accumulate=1, persistent=0):
    hide_heap()  # the earlier engines never die
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters())
    zero = {"stage": stage, "reduce_bucket_size": BUCKET, "stage3_param_persistence_threshold": persistent}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulate,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero,
    }
    engine, wrapper, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    given = {"engine": (engine, wrapper), "own": (model, optimizer), "nothing": ()}[handed]
    with MemoryTracker(*given, dirpath=name, verbose=False) as tracker:
        for _ in range(3):
            with tracker.step():
                engine.backward(engine(torch.ones(1, WIDTH, dtype=dtype)).sum())
                engine.step()


os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(RANKS)}
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes most of a minute to compile
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
train("0", 0)
train("fp32", 3, dtype=torch.float32)
train("accumulating", 2, accumulate=2)
train("persistent", 3, persistent=WEIGHTS)
for engine in ("native", "profiler"):
    os.environ["MEMCALLBACKS_ENGINE"] = engine
    for stage, handed in ((1, "nothing"), (2, "engine"), (3, "own")):
        train(f"{engine}-{stage}", stage, handed=handed)
