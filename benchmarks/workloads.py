"""Training jobs, each standing for one kind of step. Benchmarks and tests share them."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

NAMES = ("mlp", "resnet18", "gpt", "conv3d")
GPU_NAMES = ("resnet50", "gpt2")  # at their full size


@dataclass
class Workload:
    model: nn.Module
    batch: tuple
    loss: object  # a function of the model and the batch's tensors

    def __post_init__(self):
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self):
        self.optimizer.zero_grad()
        self.loss(self.model, *self.batch).backward()
        self.optimizer.step()


def mean_square(model, inputs):
    return model(inputs).square().mean()


def cross_entropy(model, inputs, labels):
    return F.cross_entropy(model(inputs), labels)


def next_token(model, tokens):
    return model(tokens, labels=tokens).loss


def build(name, device="cpu"):
    torch.manual_seed(0)
    if name == "mlp":
        model = nn.Sequential(*(layer for _ in range(50) for layer in (nn.Linear(64, 64), nn.ReLU())))
        batch, loss = (torch.randn(32, 64),), mean_square
    elif name == "resnet18":
        from torchvision.models import resnet18

        model = resnet18(num_classes=10)
        batch, loss = (torch.randn(16, 3, 64, 64), torch.randint(10, (16,))), cross_entropy
    elif name == "gpt":
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": 6, "n_embd": 128, "n_head": 4, "vocab_size": 2000, "n_positions": 128}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
        model.loss_type = "ForCausalLM"
        batch, loss = (torch.randint(2000, (4, 128)),), next_token
    elif name == "resnet50":
        from torchvision.models import resnet50

        model = resnet50()
        batch, loss = (torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))), cross_entropy
    elif name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(use_cache=False))
        model.loss_type = "ForCausalLM"
        batch, loss = (torch.randint(50257, (4, 1024)),), next_token
    else:
        model = nn.Sequential(nn.Conv3d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 16, 3, padding=1))
        batch, loss = (torch.randn(1, 4, 32, 32, 32),), mean_square
    return Workload(model.to(device), tuple(tensor.to(device) for tensor in batch), loss)
