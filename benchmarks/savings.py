"""Holds each row of `savings()` against a run in which that change is made.

python -m benchmarks.savings [lora] [llama] [segresnet] [vit] [--cpu]

It needs monai and bitsandbytes. Without `--cpu` the runs are on the simulated GPU. Wherever `how` is a whole
statement, that very line makes the change.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from memcallbacks import MemoryTracker, simulation

RANKS = 2


@dataclass
class Job:
    """A model with its data. `batch(step)` is a tuple of tensors, which `loss` takes after the model."""

    model: torch.nn.Module
    batch: Callable
    loss: Callable
    accumulation: int = 1
    foreach: bool | None = None
    late_zero_grad: bool = False


def language_job(model, rows, lengths, **options):
    def batch(step):
        return (torch.randint(model.config.vocab_size, (rows, lengths[step % len(lengths)])),)

    return Job(model.train(), batch, lambda model, tokens: model(tokens, labels=tokens).loss, **options)


def lora(device, attention="sdpa"):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=attention)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear")).to(device)
    median = 64 if device == "cpu" else 512
    lengths = torch.empty(4).log_normal_(0, 0.5).mul(median).int().tolist()
    return language_job(model, 2 if device == "cpu" else 4, lengths, accumulation=2)


def llama(device, attention="sdpa"):
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(), dtype=torch.bfloat16, attn_implementation=attention
        )
    return language_job(model, 1, [2048])


def segresnet(device):
    from monai.data import MetaTensor
    from monai.losses import DiceLoss
    from monai.networks.nets import SegResNet

    side, dice = 48 if device == "cpu" else 128, DiceLoss(sigmoid=True)
    return Job(
        SegResNet().to(device),
        lambda step: tuple(MetaTensor(torch.zeros(2, channels, side, side, side)) for channels in (1, 2)),
        lambda model, image, label: dice(model(image), label),
        late_zero_grad=True,
    )


def vit(device):
    from torchvision.models import vit_b_16

    rows = 4 if device == "cpu" else 64
    return Job(
        vit_b_16().to(device),
        lambda step: (torch.zeros(rows, 3, 224, 224), torch.zeros(rows, dtype=torch.long)),
        lambda model, image, label: torch.nn.functional.cross_entropy(model(image), label),
        late_zero_grad=True,
    )


WORKLOADS = {
    "lora": lora,
    "lora, eager attention": lambda device: lora(device, "eager"),
    "llama": llama,
    "llama, eager attention": lambda device: llama(device, "eager"),
    "segresnet": segresnet,
    "vit": vit,
}


def train(make, device, folder, change=None, how=""):
    """Train a new job for a few steps, with one change made. Returns the run."""
    gc.collect()
    torch.manual_seed(0)
    job = make(device)
    model, loss_of = job.model, job.loss
    names = {"torch": torch, "model": model, "lr": 1e-4}
    if change == "sharding":
        _pretend_ranks()
    if change in ("checkpointing", "fused_attention", "sharding"):
        exec(how, names)
    if change == "chunked_loss":
        loss_of = lambda model, tokens: _chunked_loss(model, tokens, how)  # noqa: E731
    if change == "8bit_optimizer":
        names["bitsandbytes"] = __import__("bitsandbytes")
    is_given = change in ("fused_optimizer", "8bit_optimizer")
    optimizer = eval(how, names) if is_given else torch.optim.AdamW(model.parameters(), foreach=job.foreach)
    parts = 2 if change == "smaller_batch" else 1
    period, is_late = parts * job.accumulation, job.late_zero_grad and change != "early_zero_grad"
    precision = torch.autocast(device, torch.bfloat16) if change == "mixed_precision" else nullcontext()
    with MemoryTracker(model, optimizer, dirpath=folder, verbose=False) as tracker:
        for step in range(max(3, 2 * job.accumulation) * parts):
            batch = [each[: len(each) // parts].clone().to(device) for each in job.batch(step // parts)]
            with tracker.step(batch=batch):
                with precision:
                    loss = loss_of(model, *batch)
                if is_late and step % period == 0:  # as Lightning does
                    optimizer.zero_grad()
                loss.backward()
                if (step + 1) % period == 0:
                    optimizer.step()
                    if not is_late:
                        optimizer.zero_grad()
            del batch, loss
    return tracker.results


def _chunked_loss(model, tokens, how):
    hidden = model.get_decoder()(tokens).last_hidden_state
    names = {
        "torch": torch,
        "head": model.get_output_embeddings(),
        "hidden": hidden,
        "labels": tokens.roll(-1, 1),
    }
    exec(how, names)
    del names["hidden"]
    return names.pop("loss")


def _pretend_ranks():
    """This process is one of several ranks, whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)


def _in_a_process(name, device, change=None, how=""):
    command = [sys.executable, "-m", "benchmarks.savings", "--one", json.dumps([name, device, change, how])]
    environment = simulation.environment("h200") if device == "cuda" else None
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["lora", "llama", "segresnet", "vit"])
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download other kernels for a GPU
    if arguments.one:
        name, device, *change = arguments.one
        with tempfile.TemporaryDirectory() as folder:
            run = train(WORKLOADS[name], device, folder, *change)
            peak = torch.cuda.max_memory_allocated() if device == "cuda" else run.peak().peak_bytes
            rows = run.savings()[["change", "predicted_peak_bytes", "how"]].to_numpy().tolist()
            print(json.dumps([max(peak, run.peak().peak_bytes), rows]))
        return
    device = "cpu" if arguments.cpu else "cuda"
    print("| Workload | Change | Predicted | Measured | Error |\n|---|---|---|---|---|")
    for name in (name for name in WORKLOADS if name.partition(",")[0] in arguments.workloads):
        peak, rows = _in_a_process(name, device)
        print(f"| {name} | none | | {peak / 2**30:.2f} GiB | |", flush=True)
        for change, predicted, how in rows:
            if "," not in name or change == "fused_attention":
                peak, _ = _in_a_process(name, device, change, how)
                sizes = f"{predicted / 2**30:.2f} GiB | {peak / 2**30:.2f} GiB"
                print(f"| | `{change}` | {sizes} | {predicted / peak - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
