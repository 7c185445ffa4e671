"""Marks steps, phases and regions as NVTX ranges, for Nsight Systems.

It puts no hook on the model, which would make a compiled one recompile. Its ranges are started and ended, not
pushed and popped, so that they need not nest with the user's own.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from memcallbacks.capture.intercept import intercept
from memcallbacks.capture.recordings import in_backward
from memcallbacks.capture.watchers import Fit, Watcher
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.schema import Row


class NvtxRanges(Watcher):
    """Forward lasts from the start of a step until its first backward."""

    def __init__(self, fit: Fit) -> None:
        self._say = fit.say
        self._step: int | None = None
        self._phase: int | None = None
        self._regions: list[int | None] = []
        self._is_optimizing = False
        self._works = True
        self._cleanup: ExitStack | None = None

    def _install(self) -> ExitStack:
        from torch._dynamo.eval_frame import skip_code  # slow to import, and only this option needs it

        cleanup = ExitStack()
        cleanup.callback(intercept(torch.autograd, "_engine_run_backward", self._around_backward))
        cleanup.callback(register_optimizer_step_pre_hook(self._before_optimizer).remove)
        cleanup.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)
        # After a graph break in a compiled function, these would be compiled as frames of their own.
        methods = (self._around_backward, self._before_optimizer, self._after_optimizer, self._switch)
        for function in (torch.autograd._engine_run_backward, *methods, self._start, _end):
            skip_code(function.__code__)
        return cleanup

    def _start(self, name: str) -> int | None:
        if self._works:
            try:
                return torch.cuda.nvtx.range_start(name)
            except RuntimeError:
                self._works = False
                self._say("nvtx", "nvtx=True needs a build of torch for CUDA or ROCm, so nothing is marked.")
        return None

    def _switch(self, phase: str | None) -> None:
        _end(self._phase)
        self._phase = self._start(phase) if phase and self._step is not None else None

    def _around_backward(self, run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or in_backward():
            return run_backward(*args, **kwargs)
        self._switch("backward")
        try:
            return run_backward(*args, **kwargs)
        finally:
            self._switch("optimizer" if self._is_optimizing else None)

    def _before_optimizer(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._is_optimizing = True
            # A closure runs forward and backward first, as Lightning's does.
            if not any(map(callable, (*args[1:], kwargs.get("closure")))):
                self._switch("optimizer")

    def _after_optimizer(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._is_optimizing = False
            self._switch(None)

    def step_began(self, step: Row) -> None:
        self._cleanup = self._cleanup or self._install()
        self._is_optimizing = False
        self._step = self._start(f"{step['stage']} step {step['step']}")
        self._switch("forward")

    def step_ended(self, rows: list[Row], decoded: Decoded | None) -> None:
        self._switch(None)
        _end(self._step)
        self._step = None

    def region_began(self, name: str) -> None:
        self._regions.append(self._start(name))

    def region_ended(self, name: str) -> None:
        if self._regions:
            _end(self._regions.pop())

    def close(self) -> None:
        if self._cleanup:
            self._cleanup.close()
        self.step_ended([], None)
        while self._regions:
            _end(self._regions.pop())


def _end(range_id: int | None) -> None:
    if range_id is not None:
        torch.cuda.nvtx.range_end(range_id)
