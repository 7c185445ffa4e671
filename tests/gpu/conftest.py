import pytest
import torch

from tests.gpu.tracking import DEVICE


@pytest.fixture
def second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    return "cuda:1"


@pytest.fixture
def workspace_bytes():
    """Empties the cache and has cuBLAS take its workspaces anew, so that large tensors get exact blocks."""
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(DEVICE)
    layer = torch.nn.Linear(64, 64, device=DEVICE)
    layer(torch.ones(64, 64, device=DEVICE, requires_grad=True)).sum().backward()
    del layer
    return torch.cuda.memory_allocated(DEVICE) - before


@pytest.fixture
def leave_room(workspace_bytes):
    """A function that lets the allocator reserve only so many bytes more, until the test ends."""

    def limit(fraction, device):
        with torch.cuda.device(device):  # torch 2.6 would leave it as the current one
            torch.cuda.set_per_process_memory_fraction(fraction)

    def leave_room(size, device=DEVICE):
        torch.cuda.empty_cache()
        limit((torch.cuda.memory_reserved(device) + size) / torch.cuda.mem_get_info(device)[1], device)
        limited.append(device)

    limited = []
    yield leave_room
    for device in limited:
        limit(1.0, device)
