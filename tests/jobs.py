"""Small training jobs, and counts of their memory that owe nothing to the tracker."""

import ctypes
import gc
import sys
import threading
import tracemalloc
import warnings
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import profile, record_function


def small_net(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 4))


def train_step(model, optimizer, batch=16):
    optimizer.zero_grad()
    model(torch.randn(batch, 64)).square().mean().backward()
    optimizer.step()


def nbytes(tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(storages.values())


def state_bytes(optimizer):
    return nbytes(v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v))


def counted_peaks(build, steps):
    """Each step's peak, from one unbroken run of torch's own profiler that also saw the model being built."""
    with profile(profile_memory=True) as recording:
        workload = build()
        for _ in range(steps):
            with record_function("counted step"):
                workload.step()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    level, peaks = 0, []
    for event in events:
        if event.name() == "counted step":
            peaks.append(level)
        elif event.name() == "[memory]":
            level += event.nbytes()
            if peaks:
                peaks[-1] = max(peaks[-1], level)
    return peaks


def saved_bytes(model, loss, *inputs):
    """What autograd saves for backward, without the weights, buffers and inputs that it only refers to."""
    saved = []
    # A graph that kept its own outputs would never be freed.
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        loss(model, *inputs)
    older = [*model.parameters(), *model.buffers(), *inputs]
    size = nbytes([*saved, *older]) - nbytes(older)
    saved.clear()  # the graph has the hook, and so this list
    return size


def cross_entropy(model, inputs, labels):
    return F.cross_entropy(model(inputs), labels)


def c10_flags():
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("*c10.[sd]*"))))
    return (
        ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level").value,
        ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage").value,
    )


def installed():
    """Everything process-wide that a tracker touches."""
    kineto, legacy = torch.autograd.profiler, torch.autograd.profiler_legacy
    compiler = torch._dynamo.callback_handler
    return {
        "profiler": torch.autograd._profiler_enabled(),
        "calls": (kineto._prepare_profiler, kineto._enable_profiler, legacy._enable_profiler_legacy),
        "closing calls": (kineto._disable_profiler, legacy._disable_profiler_legacy),
        "warning filters": [each for each in warnings.filters if "The .grad attribute" in str(each[1])],
        "c10 flags": c10_flags(),
        "patches": (
            nn.Module._replicate_for_data_parallel,
            getattr(torch._C, "_cuda_resetPeakMemoryStats", None),
            torch.UntypedStorage._share_fd_cpu_,
            torch._C._swap_tensor_impl,
            threading.Thread.start,
            torch._functorch.vmap._vmap_increment_nesting,
        ),
        "tracer": sys.getprofile(),
        "compile callbacks": (list(compiler.start_callbacks), list(compiler.end_callbacks)),
        "gc": gc.isenabled(),
        "tracemalloc": tracemalloc.is_tracing(),
        "files": [
            file.path for file in psutil.Process().open_files() if file.path.endswith((".jsonl", "_refs"))
        ],
    }
