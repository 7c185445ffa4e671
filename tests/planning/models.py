"""Small models, each with something that a replay can get wrong. A builder returns model, loss, batch."""

import random
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


def supervised(model, *shape):
    return model, lambda batch: model(batch).square().mean(), torch.randn(shape)


def stack(layer, depth=3, width=32):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), layer(), nn.Tanh()) for _ in range(depth)))


def mlp(depth=6, rows=1024):
    return supervised(stack(nn.GELU, depth), rows, 32)


class Residual(nn.Module):
    """As in torchvision: one in-place ReLU that is called twice, and an in-place sum between modules."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.bn1, self.bn2 = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


def resnet(blocks=3, rows=8):
    stem = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(inplace=True), nn.MaxPool2d(2)
    return supervised(nn.Sequential(*stem, *(Residual() for _ in range(blocks))), rows, 3, 50, 50)


def densenet(rows=4):
    """Its layers take a list that the caller goes on to extend."""
    from torchvision.models.densenet import DenseNet

    return supervised(DenseNet(4, (3, 2), 8, bn_size=2, drop_rate=0.1, num_classes=4), rows, 3, 128, 128)


def gpt(rows=4, layers=2, **options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": 32, "n_head": 2, "vocab_size": 64, "n_positions": 64}
    config = GPT2Config(**{**sizes, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False, **options})
    model = GPT2LMHeadModel(config).train()
    return model, lambda batch: model(batch, labels=batch).loss, torch.randint(64, (rows, 64))


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, **options)
    model = LlamaForCausalLM(config).train()
    return model, lambda batch: model(batch, labels=batch).loss, torch.randint(64, (4, 64))


class Cats(nn.Module):
    def __init__(self, repeats):
        super().__init__()
        self.narrow, self.wide, self.repeats = nn.Linear(16, 16), nn.Linear(16 * 50, 16), repeats

    def forward(self, x):
        for _ in range(self.repeats):
            x = self.wide(torch.cat([self.narrow(x)] * 50, dim=1))
        return x


def cats(repeats=6):
    return supervised(Cats(repeats), 128, 16)


def dropout():
    return supervised(stack(nn.Dropout), 1024, 32)


def rrelu():
    return supervised(stack(nn.RReLU), 1024, 32)


def spectral_norm():
    return supervised(stack(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))), 1024, 32)


def spectral_norm_by_hook():
    """Called twice before backward, as a GAN's critic is, with another `weight` attribute each time."""
    model = stack(lambda: nn.utils.spectral_norm(nn.Linear(32, 32)))
    return model, lambda batch: model(batch).mean() - model(-batch).square().mean(), torch.randn(4096, 32)


class Remembering(nn.Module):
    """Keeps a tensor for inspection, as attention layers often do."""

    def forward(self, x):
        self.last = x.detach().repeat(1, 2)
        return x.sin()


def remembering():
    return supervised(stack(Remembering, depth=4), 1024, 32)


def instance_norm():
    return supervised(stack(lambda: nn.InstanceNorm1d(16, track_running_stats=True)), 64, 16, 32)


def autocast():
    model = stack(lambda: nn.LayerNorm(32))

    def loss(batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(batch).float().square().mean()

    return model, loss, torch.randn(2048, 32)


def attention():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return supervised(nn.TransformerEncoder(layer, 2), 8, 48, 32)


def chosen_attention_kernel():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model, loss, batch = supervised(nn.TransformerEncoder(layer, 2), 8, 48, 32)
    return model, sdpa_kernel(SDPBackend.MATH)(loss), batch


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(32, 32, batch_first=True), nn.GRU(32, 32, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


def recurrent():
    return supervised(stack(Recurrent, depth=2), 256, 3, 32)


class Moody(nn.Module):
    """Depends on Python's and NumPy's random state, and on an attribute that it changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return torch.sin(x * (random.random() + np.random.rand() + float(self.calls)))


def moody():
    return supervised(stack(Moody), 1024, 32)


class NumpyKernel(torch.autograd.Function):
    """Writes its result past the dispatcher, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x):
        out = torch.zeros_like(x)
        np.exp(x.detach().numpy(), out=out.numpy())
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def custom_function():
    return supervised(stack(lambda: Lambda(NumpyKernel.apply)), 1024, 32)


def dead_branch():
    def function(x):
        x.exp().sum()  # saved, and let go before backward
        return F.silu(x)

    return supervised(stack(lambda: Lambda(function)), 1024, 32)


def already_checkpointed():
    def function(x):
        return checkpoint(lambda y: y.sin().cos(), x, use_reentrant=False, preserve_rng_state=False)

    return supervised(stack(lambda: Lambda(function)), 1024, 32)


class Skipping(nn.Sequential):
    """As fastai's SequentialEx: each layer finds the block's input in an attribute of its own input."""

    def forward(self, x):
        result = x
        for layer in self:
            result.orig = x
            following = layer(result)
            result.orig, result = None, following
        return result


def tensor_attributes():
    return supervised(stack(lambda: Skipping(nn.GELU(), nn.GELU(), Lambda(lambda x: x * x.orig))), 1024, 32)


def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        return supervised(stack(lambda: torch.jit.script(nn.BatchNorm1d(32))), 1024, 32)


def frozen_start():
    model, loss, batch = mlp(4)
    model[0].requires_grad_(False)
    return model, loss, batch


ZOO = [
    mlp,
    resnet,
    densenet,
    gpt,
    cats,
    dropout,
    rrelu,
    spectral_norm,
    spectral_norm_by_hook,
    instance_norm,
    autocast,
    attention,
    chosen_attention_kernel,
    recurrent,
    moody,
    remembering,
    custom_function,
    dead_branch,
    already_checkpointed,
    tensor_attributes,
    scripted,
    frozen_start,
]
