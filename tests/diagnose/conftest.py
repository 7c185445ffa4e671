import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """Earlier tests' tensors would move the CPU's level as they die. Freezing the rest makes scans quick."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
