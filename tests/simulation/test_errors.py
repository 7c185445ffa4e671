"""Reports on the errors that need a new process: one that has not used cuBLAS, or has allocator options."""

import pytest
import torch

from tests.simulation.children import simulated
from tests.support import MIB

GIB = 1024 * MIB


@pytest.fixture(scope="module")
def on_a_full_card(tmp_path_factory):
    """The reports on cuBLAS's first use on the second of two cards, by what had filled it."""
    script = """
        import ctypes, json, torch
        from contextlib import suppress
        from memcallbacks import MemoryTracker

        def report(filled_by):
            torch.cuda.empty_cache()
            size, outside = torch.cuda.mem_get_info()[0] >> 21 << 21, ctypes.c_void_p()
            if filled_by == "another library":
                assert runtime.cudaMalloc(ctypes.byref(outside), ctypes.c_size_t(size)) == 0
            else:
                held = torch.empty(size, dtype=torch.uint8, device="cuda")
            if filled_by == "the cache":
                del held
            with suppress(RuntimeError), MemoryTracker(verbose=False) as tracker, tracker.step():
                square @ square
            runtime.cudaFree(outside)
            oom = tracker.results.oom
            return size, oom.error, oom.advice, [oom.device, oom.op, oom.cause]

        runtime, first = ctypes.CDLL(None), torch.ones(8, device="cuda:0")
        torch.cuda.set_device(1)
        square = torch.ones(8, 8, device="cuda")
        print(json.dumps({each: report(each) for each in ("another library", "the cache", "tensors")}))
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("full"))
        return simulated(script, count=2)


@pytest.mark.parametrize(
    ("filled_by", "cause", "tip"),
    [
        ("another library", "outside", "nvidia-smi"),
        ("the cache", "outside", "cache holds {:.2f} GiB"),
        ("tensors", "use", "Delete those tensors"),
    ],
)
def test_the_cause_of_a_librarys_error_is_what_filled_the_card(on_a_full_card, filled_by, cause, tip):
    size, error, advice, facts = on_a_full_card[filled_by]
    assert "CUBLAS_STATUS_ALLOC_FAILED" in error
    assert facts == ["cuda:1", "aten::matmul", cause]
    assert tip.format(size / GIB) in advice[0]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="needs `throw_on_cudamalloc_oom`")
def test_a_request_that_is_rejected_before_it_is_tried_has_its_size():
    script = """
        import json, torch
        from contextlib import suppress
        from memcallbacks import MemoryTracker

        kept = torch.empty(60 * 2**30, dtype=torch.uint8, device="cuda")
        with suppress(torch.OutOfMemoryError), MemoryTracker(verbose=False) as tracker, tracker.step():
            torch.empty(30 * 2**30, dtype=torch.uint8, device="cuda")
        oom = tracker.results.oom
        print(json.dumps([oom.error, oom.device, oom.requested_bytes, oom.allocated_bytes, oom.cause]))
    """
    error, *facts = simulated(script, PYTORCH_CUDA_ALLOC_CONF="throw_on_cudamalloc_oom:True")
    assert "preemptively rejected" in error
    assert facts == ["cuda:0", 30 * GIB, 60 * GIB, "use"]
