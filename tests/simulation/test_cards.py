"""The simulated cards, each in a process of its own."""

import pytest
import torch

from memcallbacks.simulation.cards import CARDS
from tests.simulation.children import simulated
from tests.support import MIB

GIB = 1024 * MIB


def test_attention_holds_the_bytes_that_it_held_on_a_real_hopper_card():
    """The readings are from Wedsonlin/assignment2-systems, results/attention_benchmark.jsonl at 87b08641."""
    script = """
        import torch

        def attention(queries, keys, values):
            scores = queries @ keys.mT / queries.shape[-1] ** 0.5
            weights = (scores - scores.max(-1, keepdim=True).values).exp()
            return weights / weights.sum(-1, keepdim=True) @ values

        def reading(length, width):
            inputs = [torch.randn(8, length, width, device="cuda", requires_grad=True) for _ in range(3)]
            upstream = torch.randn(8, length, width, device="cuda")
            first = attention(*inputs)
            first.backward(upstream)
            for each in inputs:
                each.grad = None
            torch.cuda.empty_cache()
            second = attention(*inputs)
            return torch.cuda.memory_allocated() / 2**20

        print([reading(256, 16), reading(4096, 32), reading(16384, 128)])
    """
    # They are from torch 2.11, and include two cuBLAS workspaces of 32 MiB, which 2.16 does not keep.
    dropped = 64 if torch.__version__ >= "2.16" else 0
    readings = [round(each + dropped, 3) for each in simulated(script, card="h100-80gb")]
    assert readings == [68.773, 1112.375, 16833.5]


@pytest.mark.parametrize("name", CARDS)
def test_a_card_has_its_properties_trains_and_runs_out_at_its_capacity(name):
    script = """
        import json, torch

        card = torch.cuda.get_device_properties(0)
        free, total = torch.cuda.mem_get_info()
        layer = torch.nn.TransformerEncoderLayer(64, 1, batch_first=True, device="cuda")
        with torch.autocast("cuda"):
            layer(torch.ones(8, 128, 64, device="cuda")).flatten().sort().values.cumsum(0).sum().backward()
        assert torch.cuda.max_memory_allocated() < 128 * 2**20

        torch.cuda.empty_cache()
        room = (free - torch.cuda.memory_reserved()) // 2**21 * 2**21
        torch.empty(room, dtype=torch.uint8, device="cuda")
        try:
            torch.empty(room + 1, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            facts = [card.name, card.major, card.minor, card.multi_processor_count, total - free]
            print(json.dumps([facts, str(error)]))
    """
    card = CARDS[name]
    if card.capability[0] > 9 and torch.__version__ < "2.7":
        pytest.skip("this torch has no kernels for it")
    facts, message = simulated(script, card=name)
    product = f"{card.product} (simulated)"
    assert facts == [product, *card.capability, card.multiprocessors, card.context_mib * MIB]
    assert f"total capacity of {card.capacity_gib:.2f} GiB" in message


@pytest.mark.parametrize(("visible", "expected"), [(None, range(16)), ("5,2", [5, 2]), ("", [])])
def test_any_number_of_cards_of_which_some_can_be_hidden(visible, expected):
    script = """
        import pynvml, torch

        kept = [torch.empty(2**28, device=f"cuda:{index}") for index in range(torch.cuda.device_count())]
        kept += [torch.empty(2**28, device="cuda:0") for _ in kept[:1]]
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        print([pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).used // 2**30 for card in cards])
    """
    used = simulated(script, count=16, **({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))
    assert used == [[*expected, *expected[:1]].count(index) for index in range(16)]


def test_only_the_first_version_of_nvml_counts_the_drivers_reserve_as_used():
    script = """
        import pynvml, torch

        free, capacity = torch.cuda.mem_get_info()
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        old, new = (pynvml.nvmlDeviceGetMemoryInfo(card, each) for each in (None, pynvml.nvmlMemory_v2))
        old, new = [old.total, old.free, old.used], [new.total, new.free, new.used, new.reserved]
        print([free, capacity, old, new])
    """
    free, capacity, old, new = simulated(script)
    assert old == [80 * GIB, free, 80 * GIB - free]
    assert new == [80 * GIB, free, capacity - free, 80 * GIB - capacity]


def test_a_7b_llama_trains_in_under_2_gb_of_real_memory():
    script = """
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM
        from memcallbacks import MemoryTracker

        torch.set_default_dtype(torch.bfloat16)
        with torch.device("cuda"):
            model = LlamaForCausalLM(LlamaConfig(use_cache=False))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with MemoryTracker(model, optimizer, reset_peaks=False, verbose=False) as tracker:
            for _ in range(2):
                with tracker.step():
                    tokens = torch.randint(32000, (1, 2048)).cuda()
                    model(tokens, labels=tokens).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
        for parameter in model.parameters():  # as loading a checkpoint does
            parameter.data.copy_(torch.ones(parameter.shape))
        real_kib = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        print([model.num_parameters(), tracker.results.peak().peak_bytes, real_kib * 1024])
    """
    parameters, peak, real = simulated(script)
    assert parameters == 6_738_415_616
    assert 4 * 2 * parameters < peak < 79 * GIB  # weights, gradients and two moments, in 16 bits
    assert real < 2e9
