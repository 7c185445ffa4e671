"""Reports on the errors that need a new process: one that has not used cuBLAS, or has allocator options."""

import pytest
import torch

from tests.simulation.children import simulated
from tests.support import MIB

GIB = 1024 * MIB


@pytest.mark.parametrize(
    ("filled_by", "cause", "tip"),
    [
        ("another library", "outside", "nvidia-smi"),
        ("the cache", "outside", "cache holds {:.2f} GiB"),
        ("tensors", "use", "`del held`"),
    ],
)
def test_the_cause_of_a_librarys_error_is_what_filled_the_card(filled_by, cause, tip):
    script = """
        import ctypes, json, sys, torch
        from contextlib import suppress
        from memcallbacks import MemoryTracker

        on_the_first_card = torch.ones(8, device="cuda:0")
        torch.cuda.set_device(1)
        square = torch.ones(8, 8, device="cuda")
        # Torch 2.16 takes its workspace before cuBLAS's handle. This leaves a part of a segment for it.
        torch.empty(2**26, dtype=torch.uint8, device="cuda")
        other_part = torch.empty(2**21, dtype=torch.uint8, device="cuda")

        size = torch.cuda.mem_get_info()[0] // 2**21 * 2**21
        if sys.argv[1] == "another library":
            assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size)) == 0
        else:
            held = torch.empty(size, dtype=torch.uint8, device="cuda")
        if sys.argv[1] == "the cache":
            del held
            held = torch.empty(2**27, dtype=torch.uint8, device="cuda")  # so that it cannot be given back
        with suppress(RuntimeError), MemoryTracker(verbose=False) as tracker, tracker.step():
            square @ square
        oom, cached = tracker.results.oom, torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        print(json.dumps([cached, oom.error, oom.advice, [oom.device, oom.op, oom.cause]]))
    """
    cached, error, advice, facts = simulated(script, filled_by, count=2)
    assert "CUBLAS_STATUS_ALLOC_FAILED" in error
    assert facts == ["cuda:1", "aten::matmul", cause]
    assert tip.format(cached / GIB) in advice[0]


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
