import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def small_heap():
    """Each plan scans the heap for tensors. Frozen, the imported libraries are left out of those scans."""
    torch.manual_seed(0)
    gc.freeze()
    yield
    gc.unfreeze()
