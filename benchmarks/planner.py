"""How good checkpoint plans are: `python -m benchmarks.planner [--models toy gpt2] [--repeats 3]`.

Peaks are measured with torch's own profiler, in MiB above the start of one forward and backward pass.
Work redone is counted in FLOPs, and timed as CPU time over a plain step's. A missed target exits with 1.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import mean_square, next_token
from memcallbacks.capture.profiler.log_levels import quiet_profiler
from memcallbacks.planning import checkpoints
from memcallbacks.planning.checkpoints import plan_checkpoints
from memcallbacks.units import MIB

LOWEST_MIB = {"toy": 29, "resnet18": 109, "resnet50": 237, "densenet121": 77, "gpt2": 77}
SOLVE_SECONDS = {"module": 10, "op": 60}


class Toy(nn.Module):
    """Ten times over: a Linear, a `cat` of 100 copies of its output, and a Linear."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(100, 100), nn.Linear(100 * 100, 100)
        self.repeats = nn.ModuleList(Repeat(self) for _ in range(10))

    def forward(self, x):
        for repeat in self.repeats:
            x = repeat(x)
        return x


class Repeat(nn.Module):
    def __init__(self, toy):
        super().__init__()
        self.narrow, self.wide = toy.narrow, toy.wide

    def forward(self, x):
        return self.wide(torch.cat([self.narrow(x)] * 100, dim=1))


class Case(NamedTuple):
    model: nn.Module
    loss: Callable
    batch: torch.Tensor
    blocks: list[nn.Module]  # what one would checkpoint by hand
    chain: list[nn.Module]  # what one would give to checkpoint_sequential


def build(name):
    import torchvision

    torch.manual_seed(0)
    if name == "toy":
        model = Toy()
        return Case(
            model,
            partial(mean_square, model),
            torch.randn(256, 100),
            [model.narrow, model.wide],
            [*model.repeats],
        )
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": 8, "n_embd": 256, "n_head": 4, "vocab_size": 4096, "n_positions": 256}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
        model.loss_type = "ForCausalLM"
        blocks = [*model.transformer.h]
        return Case(model, partial(next_token, model), torch.randint(4096, (4, 256)), blocks, blocks)
    model = getattr(torchvision.models, name)()
    if name == "densenet121":
        blocks = [module for module in model.modules() if type(module).__name__ == "_DenseLayer"]
        return Case(
            model, partial(mean_square, model), torch.randn(8, 3, 128, 128), blocks, [*model.features]
        )
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    chain = [model.conv1, model.bn1, model.relu, model.maxpool, *blocks]
    return Case(model, partial(mean_square, model), torch.randn(16, 3, 128, 128), blocks, chain)


@contextmanager
def forwards(replacements):
    with ExitStack() as stack:
        for module, forward in replacements.items():
            stack.enter_context(mock.patch.dict(vars(module), forward=forward))
        yield


def every_block(case):
    def checkpointed(block, x, *args, **kwargs):
        x = list(x) if isinstance(x, list) else x  # DenseNet goes on to extend it
        return checkpoint(partial(type(block).forward, block), x, *args, use_reentrant=False, **kwargs)

    return forwards({block: partial(checkpointed, block) for block in case.blocks})


def square_root(case):
    """`checkpoint_sequential` with sqrt(n) segments: the first module runs all, the others nothing."""

    def run_all(x, *args, **kwargs):
        links = [lambda x, link=link: type(link).forward(link, x, *args, **kwargs) for link in case.chain]
        return checkpoint_sequential(links, round(len(links) ** 0.5), x, use_reentrant=False)

    return forwards({link: lambda x, *_, **__: x for link in case.chain} | {case.chain[0]: run_all})


def step(case):
    case.loss(case.batch).backward()
    case.model.zero_grad()


def rise_of(case):
    gc.collect()
    with quiet_profiler(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(case)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def start_of(case):
    """By arithmetic: the weights, the buffers and the batch."""
    return sum(tensor.nbytes for tensor in (*case.model.parameters(), *case.model.buffers(), case.batch))


def flops_of(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def time_ratios(case, variants, repeats):
    """Each variant's CPU time over that of the plain step in the same round."""
    ratios = {name: [] for name in variants}
    for _ in range(repeats):
        seconds = {}
        for name, variant in variants.items():
            with variant() as handle:
                if handle:
                    step(case)  # a plan's first step also checks what it rebuilds
                began = time.process_time()
                step(case)
                seconds[name] = time.process_time() - began
            ratios[name].append(seconds[name] / seconds["none"])
    return ratios


def report(name, repeats):
    """Print one model's table, and yield each target with whether it is met."""
    case = build(name)
    variants = {
        "none": nullcontext,
        "every block": partial(every_block, case),
        "sqrt(n)": partial(square_root, case),
    }
    rises, plans, searches = {}, {}, {}
    for variant, context in variants.items():
        with context():
            rises[variant] = rise_of(case)

    for level, limit in SOLVE_SECONDS.items():
        began = time.process_time()
        profiled = checkpoints.profile(
            checkpoints.make_probe(case.model, case.loss, None, level, None), case.batch
        )
        profiled_at = time.process_time()
        searches[level] = checkpoints.Search(profiled)
        plans[f"{level}, lowest"] = searches[level].plan(None)
        seconds = time.process_time() - profiled_at
        capped = ", approximate" if plans[f"{level}, lowest"].approximate else ""
        print(
            f"{name} by {level}: profiled in {profiled_at - began:.1f} s, solved in {seconds:.1f} s{capped}"
        )
        yield f"solves at {level} level within {limit} s", seconds < limit
    for rival in ("every block", "sqrt(n)"):
        search = searches["op" if name == "toy" else "module"]
        plans[f"at {rival}'s peak"] = search.plan(start_of(case) + rises[rival])
    quarter = len(case.batch) // 4
    probes = [case.batch[: max(2, quarter // 2)], case.batch[: max(3, quarter)]]
    plans["op, estimated"] = plan_checkpoints(
        case.model, case.loss, case.batch, level="op", probe_batches=probes
    )

    for variant, plan in plans.items():
        variants[variant] = partial(plan.apply, case.model)
        with variants[variant]():
            rises[variant] = rise_of(case)
    forward = flops_of(lambda: case.loss(case.batch))
    flops = {}
    for variant, context in variants.items():
        with context():
            flops[variant] = flops_of(partial(step, case))
    ratios = time_ratios(case, variants, repeats)

    print(f"{'':24}{'peak MiB':>9}{'error':>9}{'FLOPs redone':>14}{'predicted':>11}  step time")
    for variant, times in ratios.items():
        plan, error, predicted = plans.get(variant), "", ""
        if plan:
            measured = start_of(case) + rises[variant]
            share = plan.predicted_peak_bytes / measured - 1
            error, predicted = f"{share:+.3%}", f"{1 + plan.predicted_extra_time_fraction:.2f}x"
            yield f"{variant}: peak as predicted", abs(share) <= (0.05 if plan.estimated else 0.01)
            yield f"{variant}: budget met", measured <= (plan.budget_bytes or measured)
        redone = (flops[variant] - flops["none"]) / forward
        print(
            f"{variant:24}{rises[variant] / MIB:9.1f}{error:>9}{redone:14.0%}"
            f"{predicted:>11}  {statistics.median(times):.2f}x ({min(times):.2f}-{max(times):.2f})"
        )
    for rival in ("every block", "sqrt(n)"):
        yield f"redoes no more than {rival}", flops[f"at {rival}'s peak"] <= flops[rival]
    for level in ("op",) if name == "toy" else SOLVE_SECONDS:
        yield (
            f"{level} level reaches {LOWEST_MIB[name]} MiB",
            rises[f"{level}, lowest"] <= LOWEST_MIB[name] * MIB,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LOWEST_MIB, default=list(LOWEST_MIB))
    parser.add_argument("--repeats", type=int, default=3, help="rounds of timing")
    options = parser.parse_args()
    torch.set_num_threads(1)
    missed = []
    for name in options.models:
        gc.collect()
        missed += [f"{name}: {target}" for target, met in report(name, options.repeats) if not met]
        print(flush=True)
    print("Missed:" if missed else "Every target is met.", *missed, sep="\n  ")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
