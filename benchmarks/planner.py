"""How good checkpoint plans are: `python -m benchmarks.planner [--models toy gpt2] [--repeats 5]`.

Peaks are measured with torch's own profiler, in MiB above the start of one forward and backward pass.
Work redone is counted in FLOPs, and timed as CPU time over a plain step's. Each peer's peak is given to the
planner as a budget, with that peer's own aim. A missed target exits with 1.

A shared machine has slow spells of some seconds, so what is timed waits for their end.
"""

import argparse
import ctypes
import gc
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._functorch import config as compiler_config
from torch._guards import detect_fake_mode
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.workloads import mean_square, next_token
from memcallbacks.capture.profiler.log_levels import quiet_profiler
from memcallbacks.errors import BudgetError
from memcallbacks.planning import checkpoints
from memcallbacks.planning.probe.marks import pace
from memcallbacks.units import MIB

MODELS = ("toy", "resnet18", "resnet50", "densenet121", "gpt2", "llama", "lora")
LOWEST_MIB = {"toy": 29, "resnet18": 109, "resnet50": 237, "densenet121": 77, "gpt2": 77}
SOLVE_SECONDS = {"module": 10, "op": 60, "flops": 60}
TIME_ERROR = 0.15
SLOWDOWN = 1.25  # of a fixed piece of Python, beyond which something else is taking the core
MEMORY_BUDGET = 0.5  # the share of the activations that torch's compiler may keep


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
    blocks: Sequence[nn.Module] = ()  # what one would checkpoint by hand
    chain: Sequence[nn.Module] = ()  # what one would give to checkpoint_sequential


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
    if name in ("llama", "lora"):
        model = deep_llama(with_lora=name == "lora")
        return Case(model, partial(next_token, model), torch.randint(512, (4, 64 if name == "lora" else 32)))
    model = getattr(torchvision.models, name)()
    if name == "densenet121":
        blocks = [module for module in model.modules() if type(module).__name__ == "_DenseLayer"]
        return Case(
            model, partial(mean_square, model), torch.randn(8, 3, 128, 128), blocks, [*model.features]
        )
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    chain = [model.conv1, model.bn1, model.relu, model.maxpool, *blocks]
    return Case(model, partial(mean_square, model), torch.randn(16, 3, 128, 128), blocks, chain)


def deep_llama(*, with_lora):
    """So narrow that Python takes most of a step."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "vocab_size": 512}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=30 if with_lora else 32, use_cache=False))
    lora = LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.05)
    return get_peft_model(model, lora) if with_lora else model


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


@contextmanager
def hugging_face(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # transformers 6 renames these
        case.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        case.model.disable_input_require_grads()  # a gradient that nobody needs would count as work redone
        yield
        case.model.gradient_checkpointing_disable()


def compiled(case):
    """The case under `activation_memory_budget`, and a step's FLOPs. It runs the same kernels as the rest."""
    flops = []

    def counting(graph, inputs):
        with detect_fake_mode(inputs):
            flops.append(flops_of(partial(graph, *inputs)))
        return boxed_nop(graph, inputs)

    torch.compiler.reset()
    backend = partial(aot_eager, fw_compiler=counting, bw_compiler=counting)
    peer = case._replace(loss=torch.compile(lambda x: case.loss(x), backend=backend, fullgraph=True))
    with compiler_config.patch(activation_memory_budget=MEMORY_BUDGET):
        step(peer)
    return peer, sum(flops)


def step(case):
    case.loss(case.batch).backward()
    case.model.zero_grad()


def seconds_of_a_step(case):
    began = time.process_time()
    step(case)
    return time.process_time() - began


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
    def forward(query, key, value, *_, **__):
        return sdpa_flop_count(query, key, value)

    def backward(gradient, query, key, value, *_, **__):
        return sdpa_backward_flop_count(gradient, query, key, value)

    attention = {  # which torch does not count on the CPU
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: forward,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    }
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        work()
    return counter.get_total_flops()


@cache
def best_pace():
    return min(pace() for _ in range(20_000))


def at_full_speed(work):
    """Do some work between two moments at which the machine has its full speed, if it soon does."""
    for _ in range(3):
        deadline = time.monotonic() + 20
        while pace() > SLOWDOWN * best_pace() and time.monotonic() < deadline:
            time.sleep(0.1)
        result = work()
        if pace() <= SLOWDOWN * best_pace():
            break
    return result


def search_for(case, level, *, counts_flops=False, probe_batches=None):
    probe = checkpoints.make_probe(case.model, case.loss, None, level, None)
    probe.counts_flops = counts_flops
    return checkpoints.Search(at_full_speed(partial(checkpoints.profile, probe, case.batch, probe_batches)))


class Variant:
    """One way to run a case, and what is measured of it."""

    def __init__(self, case, context=nullcontext, *, plan=None, flops=None):
        self.case, self.plan, self.seconds = case, plan, []
        self.context = partial(plan.apply, case.model) if plan else context
        with self.context():
            self.rise = rise_of(case)
            self.flops = flops or flops_of(partial(step, case))

    def time(self):
        with self.context():
            seconds = at_full_speed(work := partial(seconds_of_a_step, self.case))
            # A short step is slower right after the model was patched, which training does not repeat.
            self.seconds.append(seconds if seconds > 0.7 else at_full_speed(work))


def peers_of(name, case):
    """Each peer, with the search that meets it. The compiler chooses single operators, by their FLOPs."""
    level = "op" if name == "toy" else "module"
    if case.blocks:
        yield "every block", Variant(case, partial(every_block, case)), level
        yield "sqrt(n)", Variant(case, partial(square_root, case)), level
    if hasattr(case.model, "gradient_checkpointing_enable"):
        yield "Hugging Face", Variant(case, partial(hugging_face, case)), level
    peer, flops = compiled(case)
    yield "torch.compile", Variant(peer, flops=flops), "flops"


def report(name, repeats):
    """Print one model's table, and yield each target with whether it is met."""
    case = build(name)
    quarter = len(case.batch) // 4
    probes = [case.batch[: max(2, quarter // 2)], case.batch[: max(3, quarter)]]
    estimated = search_for(case, "op", probe_batches=probes).plan(None)
    variants = {"none": Variant(case), "op, estimated": Variant(case, plan=estimated)}
    searches = {level: search_for(case, level) for level in ("module", "op")}
    searches["flops"] = search_for(case, "op", counts_flops=True)

    for kind, limit in SOLVE_SECONDS.items():
        began = time.process_time()
        capped = ", approximate" if searches[kind].frontier.approximate else ""
        seconds = time.process_time() - began
        print(f"{name} by {kind}: solved in {seconds:.1f} s{capped}")
        yield f"solves by {kind} within {limit} s", seconds < limit
    for level in ("module", "op"):
        variants[f"{level}, lowest"] = lowest = Variant(case, plan=searches[level].plan(None))
        if name in LOWEST_MIB and (name, level) != ("toy", "module"):
            yield f"{level} level reaches {LOWEST_MIB[name]} MiB", lowest.rise <= LOWEST_MIB[name] * MIB

    for label, peer, kind in peers_of(name, case):
        variants[label], budget = peer, start_of(case) + peer.rise
        try:
            variants[f"at the peak of {label}"] = ours = Variant(case, plan=searches[kind].plan(budget))
            if kind == "flops":
                variants["the quickest at that peak"] = Variant(case, plan=searches["op"].plan(budget))
        except BudgetError:
            yield f"reaches the peak of {label}", False
        else:
            yield f"redoes no more than {label}", ours.flops <= peer.flops

    searches.clear()  # or each full garbage collection would walk them
    for variant in [*variants.values()] * repeats:
        variant.time()
    yield from table(variants, variants["none"], flops_of(lambda: case.loss(case.batch)), start_of(case))


def table(variants, plain, forward_flops, start):
    print(f"{'':30}peak MiB    error  redone  step time          predicted  errors: ratio, seconds")
    for label, variant in variants.items():
        ratios = [seconds / statistics.median(plain.seconds) for seconds in variant.seconds]
        ratio, error, predictions = statistics.median(ratios), "", ""
        if plan := variant.plan:
            peak, predicted = start + variant.rise, 1 + plan.predicted_extra_time_fraction
            share = plan.predicted_peak_bytes / peak - 1
            seconds = plan.step_time_s + plan.predicted_extra_time_s
            errors = predicted / ratio - 1, seconds / statistics.median(variant.seconds) - 1
            error, predictions = f"{share:+.3%}", f"{predicted:11.2f}x{errors[0]:+15.0%}{errors[1]:+9.0%}"
            yield f"{label}: peak as predicted", abs(share) <= (0.05 if plan.estimated else 0.01)
            yield f"{label}: budget met", peak <= (plan.budget_bytes or peak)
            yield f"{label}: time as predicted", max(map(abs, errors)) <= TIME_ERROR
        redone = (variant.flops - plain.flops) / forward_flops
        print(
            f"{label:30}{variant.rise / MIB:8.1f}{error:>9}{redone:8.1%}"
            f"  {ratio:.2f}x ({min(ratios):.2f}-{max(ratios):.2f}){predictions}"
        )


def keep_freed_memory():
    """As a GPU's allocator does. Under glibc's defaults, page faults come and go with the heap's shape."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--repeats", type=int, default=5, help="the rounds of timing")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    missed = []
    for name in options.models:
        gc.collect()
        missed += [f"{name}: {target}" for target, met in report(name, options.repeats) if not met]
        print(flush=True)
    print("Missed:" if missed else "Every target is met.", *missed, sep="\n  ")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
