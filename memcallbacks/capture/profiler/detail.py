"""How much a detailed recording notes. Shapes and stacks are given up where they would harm the program."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch._functorch import eager_transforms, vmap

from memcallbacks.capture.patch import intercept
from memcallbacks.capture.profiler.recordings import TRACER_CRASHES, DetailedRecording
from memcallbacks.errors import WarnOnce

# The profiler has a weak reference to each op's inputs, and with stacks to each module's parameters.
# Swapping refuses such a tensor: https://github.com/pytorch/pytorch/issues/170137
_SWAP = (torch._C, "_swap_tensor_impl")
# And the references would keep every value inside these transforms alive.
_TRANSFORMS = [
    (vmap, "_vmap_increment_nesting"),
    (eager_transforms, "_grad_increment_nesting"),
    (eager_transforms, "_jvp_increment_nesting"),
]
_NO_SHAPES, _NO_STACKS = "shapes", "modules or source lines"
_FAULTS_WITH_STACKS = 2  # one may be chance, as when a thread ends


class Detail:
    """Opens detailed recordings. `close` closes the open one, if that is safe just now, and returns it."""

    def __init__(self, close: Callable[[], object], warn_once: WarnOnce) -> None:
        self._close, self._warn_once = close, warn_once
        self._lacks: set[str] = set()
        self._faults = 0
        self._patches = ExitStack()

    def open(self) -> DetailedRecording:
        if TRACER_CRASHES:
            self._give_up("on Python 3.13, its tracer crashes before torch 2.8", _NO_STACKS)
        shapes, stacks = _NO_SHAPES not in self._lacks, _NO_STACKS not in self._lacks
        if shapes or stacks:
            self._watch(*_SWAP, "it makes `swap_tensors` fail", _NO_SHAPES, _NO_STACKS)
        for owner, name in _TRANSFORMS if shapes else ():
            self._watch(owner, name, "it keeps the values inside `torch.func` alive", _NO_SHAPES)
        return DetailedRecording(shapes=shapes, stacks=stacks)

    def _watch(self, owner: Any, name: str, *loss: str) -> None:
        if hasattr(owner, name):
            self._patches.callback(intercept(owner, name, partial(self._give_way, loss)))

    def _give_way(self, loss: tuple[str, ...], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.unpatch()
        if isinstance(recording := self._close(), DetailedRecording):
            recording.release()
        self._give_up(f"{loss[0]}, so one step has no trace and no CPU level", *loss[1:])
        return call(*args, **kwargs)

    def unpatch(self) -> None:
        self._patches.close()

    def was_harmless(self, recording: DetailedRecording) -> bool:
        """Learn from a recording that has been read. If it held memory, its figures are not the user's."""
        self._faults += recording.fault is not None
        if self._faults >= _FAULTS_WITH_STACKS:  # https://github.com/pytorch/pytorch/issues/155446
            self._give_up("its Python tracer keeps failing", _NO_STACKS)
        if held_memory := recording.release():
            self._give_up(
                "it kept tensors alive through one step, which has no trace or CPU level", _NO_SHAPES
            )
        return not held_memory

    def _give_up(self, reason: str, *details: str) -> None:
        self._lacks.update(details)
        lost = ", ".join(details)
        self._warn_once(f"no {lost}", f"traces will have no {lost}. Torch's profiler is the cause: {reason}.")
