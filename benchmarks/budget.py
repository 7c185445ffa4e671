"""Trains the reference workloads under a `MemoryBudget`, on simulated cards that they do not fit.

python -m benchmarks.budget [lora] [llama] [segresnet] [vit] [--budget 85%]

It needs monai. Peaks are those of torch's own counters, over the whole fit.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import time

import lightning as L
import torch

from benchmarks.savings import WORKLOADS
from memcallbacks import MemoryBudget, simulation
from memcallbacks.units import GIB

# The card, and by what factor the batch is larger than in `benchmarks.savings`.
CASES = {"lora": ("l4", 4), "llama": ("a100-80gb", 4), "segresnet": ("l4", 10), "vit": ("rtx4090", 4)}
STEPS = 8


class Module(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.model, self.loss = job.model, job.loss

    def training_step(self, batch):
        return self.loss(self.model, *batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(name, budget):
    """The whole fit's peaks in GiB, allocated and on the device, and its seconds. None if it ran out."""
    torch.manual_seed(0)
    job, callbacks = WORKLOADS[name]("cuda"), [MemoryBudget(budget)] if budget else []
    batches = ([torch.cat([each] * CASES[name][1]) for each in job.batch(step)] for step in range(STEPS))
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    trainer = L.Trainer(
        devices=1, max_epochs=1, accumulate_grad_batches=job.accumulation, callbacks=callbacks, **quiet
    )
    free, total = torch.cuda.mem_get_info()
    context, began = total - free - torch.cuda.memory_reserved(), time.process_time()
    try:
        trainer.fit(Module(job), batches)
    except torch.OutOfMemoryError:
        return None
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved() + context, total
    return [*(peak / GIB for peak in peaks), time.process_time() - began]


def _in_a_process(name, budget):
    command = [sys.executable, "-m", "benchmarks.budget", name, "--one", "--budget", budget]
    environment = simulation.environment(CASES[name][0])
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    *printed, result = output.splitlines()
    print(*printed, sep="\n", file=sys.stderr)
    return json.loads(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(CASES))
    parser.add_argument("--budget", default="85%")
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download other kernels for a GPU
    logging.disable(logging.INFO)
    if arguments.one:
        print(json.dumps(fit(arguments.workloads[0], arguments.budget)))
        return
    print("| Workload | Card | Without it | Allocated | On the device | Seconds |\n|---|---|---|---|---|---|")
    for name in arguments.workloads:
        plain, kept = (_in_a_process(name, budget) for budget in ("", arguments.budget))
        row = [name, CASES[name][0], f"{plain[0]:.1f} GiB" if plain else "Out of memory"]
        if kept:
            allocated, used, total, seconds = kept
            row += [f"{allocated:.1f} GiB", f"{used:.1f} GiB ({used / total:.0%})", f"{seconds:.0f}"]
        print("|", " | ".join(row if kept else [*row, "Out of memory", "", ""]), "|", flush=True)


if __name__ == "__main__":
    main()
