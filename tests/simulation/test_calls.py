"""What torch can do on the simulated GPU, and how it is told of what it cannot."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memcallbacks.simulation import build
from tests.devices import IS_SIMULATED
from tests.support import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_SIMULATED, reason="is about the simulation")]


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def ops_and_peak(forward):
    """The ops of a forward and a backward pass, and the most that they add to the allocated bytes."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autograd.profiler.profile() as profile:
        forward().float().sum().backward()
    return {event.name for event in profile.function_events}, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("benchmark", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_convolutions_go_through_cudnn(dtype, benchmark):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 3))
    model, images = model.to("cuda", dtype), ones(4, 8, 32, 32, dtype=dtype)
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
        ops, peak = ops_and_peak(lambda: model(images))
    assert {"aten::cudnn_convolution", "aten::cudnn_convolution_transpose"} <= ops
    assert 3 * images.nbytes < peak < 8 * images.nbytes


@pytest.mark.parametrize("name", ["cudnn", "flash", "efficient"])
def test_fused_attention_makes_no_matrix_of_scores(name):
    heads = ones(2, 4, 2048, 64, dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(getattr(SDPBackend, f"{name.upper()}_ATTENTION")):
        ops, peak = ops_and_peak(lambda: nn.functional.scaled_dot_product_attention(heads, heads, heads))
    assert f"aten::_scaled_dot_product_{name}_attention_backward" in ops
    assert 4 * heads.nbytes <= peak < 2 * 4 * 2048 * 2048 * 2


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize(("kind", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_an_rnn_has_its_weights_in_one_block_and_saves_its_gates(kind, gates, projected):
    options = {"proj_size": 16} if projected and kind is nn.LSTM else {"bidirectional": projected}
    model, sequences = kind(24, 64, num_layers=2, device="cuda", **options), ones(100, 32, 24)
    ops, peak = ops_and_peak(lambda: model(sequences)[0])
    assert "aten::_cudnn_rnn_backward" in ops
    weights = list(model.parameters())
    assert {each.untyped_storage().nbytes() for each in weights} == {sum(each.nbytes for each in weights)}
    assert len({each.data_ptr() for each in weights}) == len(weights)
    states = 2 * 100 * 32 * 64 * 4
    assert gates * states <= peak < 20 * states


def test_small_copies_carry_values_and_all_else_is_zeros():
    values = torch.arange(1.0, MIB // 4 + 2)
    assert torch.equal(values[:-1].cuda().cpu(), values[:-1])
    assert not values.cuda().cpu().any()
    assert not (values[:8].cuda() + 1).cpu().any()


@pytest.mark.parametrize("shape", [(), (5,), (300, 300), (4096, 4096)], ids=str)
def test_a_tensor_can_be_printed_whatever_was_in_its_memory(shape):
    stale = [torch.full((2**power,), 77, dtype=torch.uint8).cuda() for power in range(21) for _ in range(4)]
    del stale
    assert re.match(r"tensor\(\[*0\.", repr(ones(*shape) * 2))


@pytest.mark.parametrize(
    ("call", "work"),
    [
        ("cusolverDnCreate", lambda: torch.linalg.cholesky(ones(8, 8))),
        ("cusparseCreate", lambda: torch.eye(8).to_sparse_csr().cuda() @ ones(8, 8)),
        ("cudaIpcGetMemHandle", lambda: ones(8).untyped_storage()._share_cuda_()),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_cannot_be_simulated_is_refused_by_name(call, work):
    with pytest.raises(RuntimeError, match=call):
        work()
    assert ones(8).sum().item() == 0  # and the device still works


def symbols(library, which):
    lines = subprocess.check_output(["nm", "-D", f"--{which}-only", library], text=True).splitlines()
    return {line.split()[-1].split("@")[0] for line in lines}


def test_every_call_that_torch_makes_is_served_or_refused():
    """One that is left out reaches NVIDIA's own library, with a handle that it never made."""
    folder = Path(torch.__file__).with_name("lib")
    names = ("torch_cuda", "torch_cpu", "torch_python", "c10_cuda", "caffe2_nvrtc")
    wanted = set().union(*(symbols(folder / f"lib{name}.so", "undefined") for name in names))
    wanted = {name for name in wanted if re.match(r"_*cu(da|blas|dnn|fft|[A-Z])|nccl|nvml", name)}
    unserved = wanted - symbols(build.LIBRARIES / build.DRIVER, "defined")
    assert {"cudaMalloc", "cublasCreate_v2", "cudnnCreate"} <= wanted
    harmless = "Version$|Error(Name|String)$|^cudnnGetProperty$|^cuFile"  # these take no handle of ours
    assert [name for name in unserved if not re.search(harmless, name)] == []
