"""Small models of the reference workloads' families, and a check of each prediction against a real run."""

import tempfile

import pytest
import torch
from torch import nn

from benchmarks.savings import Job, language_job, train


def small_llama(device, attention="sdpa", vocabulary=2000, width=64):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device)


def lora(device):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(small_llama(device), peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    return language_job(model, 4, [64, 24, 16, 40], accumulation=2)


def eager(device):
    return language_job(small_llama(device, "eager", vocabulary=100), 1, [256])


def llama(device):
    """Its weights outweigh the rest."""
    return language_job(small_llama(device, vocabulary=100, width=256), 1, [8], foreach=True)


def vit(device):
    models = pytest.importorskip("torchvision.models")
    return Job(
        models.VisionTransformer(32, 4, num_layers=4, num_heads=4, hidden_dim=64, mlp_dim=256).to(device),
        lambda step: (torch.zeros(8, 3, 32, 32), torch.zeros(8, dtype=torch.long)),
        lambda model, image, label: nn.functional.cross_entropy(model(image), label),
        late_zero_grad=True,
    )


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(*(each for _ in range(2) for each in (norm(8), nn.ReLU(), _convolution(8))))

    def forward(self, x):
        return x + self.body(x)


def _convolution(channels):
    return nn.Conv3d(channels, 8, 3, padding=1)


def segresnet(device, norm=lambda channels: nn.GroupNorm(2, channels), side=12):
    model = nn.Sequential(_convolution(1), *(Residual(norm) for _ in range(6))).to(device)
    return Job(model, lambda step: (torch.zeros(2, 1, side, side, side),), lambda net, x: net(x).mean())


def square(device):
    """Its activations have the shape of its weights."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Tanh()) for _ in range(6)))
    return Job(model.to(device), lambda step: (torch.ones(256, 256),), lambda net, x: net(x).sum(), 2)


def run_of(make, device="cpu", *change):
    return train(make, device, tempfile.mkdtemp(dir="."), *change)


def check_predictions(make, device, expected):
    """Each of these changes is listed. Once it is made the peak is as predicted, and it is listed no more."""
    table = run_of(make, device).savings().set_index("change")
    assert set(table.index) >= set(expected)
    for change in expected:
        changed = run_of(make, device, change, table.at[change, "how"])
        assert table.at[change, "predicted_peak_bytes"] == pytest.approx(
            changed.peak().peak_bytes, rel=0.1
        ), change
        assert change == "smaller_batch" or change not in set(changed.savings()["change"])
    return table
