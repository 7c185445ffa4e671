"""`MemoryBudget` on CUDA, against torch's own counters."""

import ctypes
import gc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from memcallbacks.errors import BudgetError
from memcallbacks.simulation import build
from memcallbacks.simulation.doubts import Doubts
from tests.devices import IS_SIMULATED
from tests.gpu.tracking import DEVICE
from tests.support import HAS_TORCHSCRIPT, MIB

pytestmark = pytest.mark.gpu

GIB = 1024 * MIB


@pytest.fixture(autouse=True)
def emptied_cache():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    gc.collect()
    torch.cuda.empty_cache()


def lightning_fit(model, loss, batches, budget=None, **options):
    package = pytest.importorskip("lightning.pytorch")
    from memcallbacks import MemoryBudget
    from tests.trainers import trainer

    class Module(package.LightningModule):
        def training_step(self, batch):
            return loss(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module, callbacks = Module(), [MemoryBudget(budget)] if budget else []
    module.model = model
    fit = trainer(*callbacks, accelerator="cuda", devices=1, max_epochs=1, **options).fit
    fit(module, DataLoader(batches, batch_size=None))


def llama(layers=32, **sizes):
    transformers = pytest.importorskip("transformers")
    with torch.device(DEVICE):
        config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
        return transformers.LlamaForCausalLM(config).bfloat16().train()


def language_fit(model, shapes, budget=None):
    batches = [torch.zeros(shape, dtype=torch.long) for shape in shapes]
    lightning_fit(model, lambda tokens: model(tokens, labels=tokens).loss, batches, budget)


def used_share():
    """The most that this process has taken of the device."""
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()) / total


def test_a_7b_llama_that_runs_out_of_memory_trains_within_a_share():
    if not 75 * GIB < torch.cuda.mem_get_info()[0] < 90 * GIB:
        pytest.skip("needs a free card of 80 GB")
    model = llama()
    with pytest.raises(torch.OutOfMemoryError):
        language_fit(model, [(4, 2048)] * 2)
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    language_fit(model, [(4, 2048)] * 3, "85%")
    assert used_share() <= 0.85


def test_a_vit_in_mixed_precision_trains_within_a_size():
    model = pytest.importorskip("torchvision").models.vit_b_16()
    batches = [torch.zeros(1, 1, 1, 1).expand(rows, 3, 224, 224) for rows in (32, 128, 64)]
    options = {"precision": "16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1}
    lightning_fit(model, lambda images: model(images).square().mean(), batches * 2, "5GiB", **options)
    assert 0.9 * 5 * GIB < torch.cuda.max_memory_allocated() <= 5 * GIB


def test_longer_sequences_under_attention_stay_within_the_budget():
    model = llama(4, hidden_size=512, intermediate_size=1024, vocab_size=1000, attn_implementation="eager")
    language_fit(model, [(2, 512), (2, 1024), (2, 1900), (2, 1500), (1, 2048)], "5GiB")
    assert 0.5 * 5 * GIB < torch.cuda.max_memory_allocated() <= 5 * GIB


@pytest.mark.skipif(not IS_SIMULATED, reason="only a simulation has doubts")
def test_what_a_budget_reads_is_no_reason_to_doubt_a_simulated_run():
    doubts = Doubts()
    try:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(16)))
        lightning_fit(model, lambda x: model(x).sum(), [torch.zeros(2**16, 256)], "1GiB")
    finally:
        ctypes.CDLL(build.DRIVER).simulation_listen(None)
    assert doubts.messages() == {}


def test_a_share_keeps_to_the_allocators_own_limit_and_explains_its_figures(capsys, leave_room):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(16)))
    leave_room(1536 * MIB)
    lightning_fit(model, lambda x: model(x).sum(), [torch.zeros(2**16, 256)], "100%")
    printed = capsys.readouterr().out
    assert "aims lower to leave the allocator slack" in printed
    assert ("extra time      unknown" in printed) == IS_SIMULATED


def test_an_optimizer_that_overfills_the_device_is_named(leave_room):
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4)))  # 256 MiB
    leave_room(800 * MIB)
    with pytest.raises(BudgetError, match="even with no activations kept") as raised:
        lightning_fit(model, lambda x: model(x).sum(), [torch.zeros(8, 4096)], "700MiB")
    assert raised.value.lowest_peak_bytes is None
    assert "parameter 256.1 MiB" in str(raised.value)
    assert "With 8bit_optimizer, the peak would be at least" in str(raised.value)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs torch.jit.script")
def test_fastai_in_mixed_precision():
    basics = pytest.importorskip("fastai.basics")
    from fastai.callback.fp16 import MixedPrecision

    from memcallbacks.fastai import MemoryBudget

    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(32)))
    seen = []
    model[0].register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    model[-1][0].weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cuda")))
    pairs = [(torch.zeros(2**16, 256),) * 2] * 2
    loaders = basics.DataLoaders(*(basics.DataLoader(pairs, bs=None) for _ in range(2)), device=DEVICE)
    basics.Learner(loaders, model, loss_func=nn.MSELoss()).fit(
        1, cbs=[MixedPrecision("bf16"), MemoryBudget("1GiB")]
    )

    assert set(seen) == {torch.bfloat16, False}
    assert not torch.is_autocast_enabled("cuda")
    assert 0.8 * GIB < torch.cuda.max_memory_allocated() <= GIB  # its activations alone are 2 GiB
