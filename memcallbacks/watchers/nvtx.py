"""Marks steps, phases and regions as NVTX ranges, for Nsight Systems.

It puts no hook on the model or the optimizer, which would make a compiled one recompile. Its ranges are
started and ended, not pushed and popped, so that they need not nest with the user's own.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.profiler import record_function

from memcallbacks.capture.patch import intercept
from memcallbacks.capture.torch_private import in_backward
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.schema import StepRow
from memcallbacks.watchers.base import Fit, Watcher

_OPTIMIZER_STEP = "Optimizer.step#"  # the range that torch opens around each one


class NvtxRanges(Watcher):
    """Opens and closes the ranges. Forward lasts from the start of a step until its first backward."""

    def __init__(self, fit: Fit) -> None:
        self._warn_once = fit.warn_once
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
        cleanup.callback(intercept(record_function, "__enter__", self._around_enter))
        cleanup.callback(intercept(record_function, "__exit__", self._around_exit))
        # After a graph break in a compiled function, these would be compiled as frames of their own.
        methods = (self._around_backward, self._around_enter, self._around_exit, self._switch)
        for function in (torch.autograd._engine_run_backward, *methods, self._start, _end, in_backward):
            skip_code(function.__code__)
        return cleanup

    def _start(self, name: str) -> int | None:
        if self._works:
            try:
                return torch.cuda.nvtx.range_start(name)
            except RuntimeError:
                self._works = False
                self._warn_once(
                    "nvtx", "nvtx=True needs a build of torch for CUDA or ROCm. Nothing is marked."
                )
        return None

    def _switch(self, phase: str | None) -> None:
        _end(self._phase)
        self._phase = self._start(phase) if phase and self._step is not None else None

    def _around_backward(self, run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if in_backward():
            return run_backward(*args, **kwargs)
        self._switch("backward")
        try:
            return run_backward(*args, **kwargs)
        finally:
            self._switch("optimizer" if self._is_optimizing else None)

    def _around_enter(self, enter: Callable[..., Any], scope: record_function) -> Any:
        if scope.name.startswith(_OPTIMIZER_STEP):
            self._is_optimizing = True
            if self._phase is None:  # or else a closure is about to run forward and backward
                self._switch("optimizer")
        return enter(scope)

    def _around_exit(self, exit: Callable[..., Any], scope: record_function, *error: Any) -> Any:
        if scope.name.startswith(_OPTIMIZER_STEP):
            self._is_optimizing = False
            self._switch(None)
        return exit(scope, *error)

    def step_began(self, step: StepRow) -> None:
        self._cleanup = self._cleanup or self._install()
        self._is_optimizing = False
        self._step = self._start(f"{step['stage']} step {step['step']}")
        self._switch("forward")

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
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
