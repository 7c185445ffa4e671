"""Records the allocator's events during the probe's passes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from memcallbacks.capture.counters.cuda_history import AllocatorHistory, add_history
from memcallbacks.capture.engines import standalone_recording
from memcallbacks.capture.torch_private import device_name
from memcallbacks.errors import warn
from memcallbacks.events.model import Trace
from memcallbacks.events.orphans import infer_addresses


@contextmanager
def recording_on(device: torch.device) -> Iterator[Trace]:
    """A trace that is filled in when the block ends. On CUDA, the allocator's history completes it."""
    has_history = device.type == "cuda"
    with ExitStack() as stack:
        if has_history:
            history = AllocatorHistory(lambda *_: None)  # it is read only once, so its speed is no matter
            stack.callback(history.end)
            history.begin()
        with standalone_recording() as trace:
            yield trace
        if has_history and (snapshot := history.snapshot()):
            name = device_name(device)
            add_history(trace, name, snapshot["device_traces"][device.index], [])
            if any(event.device == name and event.requested is None for event in trace.allocations):
                warn(
                    "the allocator history that you record is too short for the planner's steps, so the "
                    "plan's peaks may be wrong. Raise its `max_entries`, or plan before you turn it on."
                )
    infer_addresses(trace)
