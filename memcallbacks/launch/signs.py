"""The signs of a training loop: calls of models, backward passes, updates, and requests for a batch.

Nothing is put on the script's own objects, which it may copy or save.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader
from wrapt import register_post_import_hook

from memcallbacks.capture.frames import locals_of
from memcallbacks.capture.patch import intercept
from memcallbacks.capture.tensors.wrappers import parameters_in
from memcallbacks.capture.torch_private import in_backward
from memcallbacks.errors import warn


class Listener(Protocol):
    """Hears the signs of the main thread."""

    def model_called(self, model: nn.Module, site: Hashable, batch: Any) -> None:
        """A module with parameters is called outside any other. `site` stands for it and the call stack."""

    def backward_begins(self) -> None: ...

    def optimizer_made(self, optimizer: Any) -> None: ...

    def optimizer_stepped(self, optimizer: Any) -> None: ...

    def batch_wanted(self, dataset: int, is_first: bool) -> None: ...


class Signs:
    """Passes the signs on until `close`, or until a fault of the listener's."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._call = nn.Module._wrapped_call_impl.__code__
        self._set_compiler: Any = vars(torch._C._dynamo.eval_frame)["set_eval_frame"]
        self._inner: dict[int, weakref.ref[nn.Module]] = {}  # the modules that tell nothing
        with ExitStack() as stack:
            # Every call of a module first reads this attribute, which is None. A global hook would show in
            # tracebacks, slow each module down, and change what the compiler makes of a model.
            nn.Module._compiled_call_impl = self  # type: ignore[assignment]
            stack.callback(setattr, nn.Module, "_compiled_call_impl", None)
            stack.callback(intercept(torch.autograd, "_engine_run_backward", self._around_backward))
            stack.callback(intercept(torch.optim.Optimizer, "__init__", self._around_optimizer))
            stack.callback(intercept(dataloader._BaseDataLoaderIter, "__next__", self._around_fetch))
            stack.callback(register_optimizer_step_post_hook(self._after_update).remove)
            self.close = stack.pop_all().close
        wrapper = torch.autograd._engine_run_backward
        register_post_import_hook(partial(self._hide_from_compiler, wrapper), "torch._dynamo.eval_frame")

    def _hide_from_compiler(self, wrapper: Callable[..., Any], eval_frame: Any) -> None:
        """After a graph break in a compiled function, these would be compiled as frames of their own."""
        hooks = (self._around_backward, self._around_optimizer, self._around_fetch, self._after_update)
        for function in (wrapper, *hooks, self.__get__, self._pass_on):
            eval_frame.skip_code(function.__code__)

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> None:
        if not torch.compiler.is_compiling() and module is not None and id(module) not in self._inner:
            self._pass_on(self._module_called, module, sys._getframe(1))

    def _around_backward(self, run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._pass_on(self._listener.backward_begins)
        return run_backward(*args, **kwargs)

    def _around_optimizer(self, init: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self._pass_on(self._listener.optimizer_made, optimizer)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self._pass_on(self._listener.optimizer_stepped, optimizer)

    def _around_fetch(self, fetch: Callable[..., Any], batches: Any) -> Any:
        self._pass_on(self._batch_wanted, batches)
        return fetch(batches)

    def _pass_on(self, hear: Callable[..., None], *arguments: Any) -> None:
        if torch.compiler.is_compiling():
            return
        compiler = self._set_compiler(None)
        try:
            if _is_the_loop():
                hear(*arguments)
        except Exception as error:
            self.close()
            warn(f"the search for steps stopped after a fault of its own ({error!r}). Training goes on.")
        finally:
            self._set_compiler(compiler)

    def _batch_wanted(self, batches: Any) -> None:
        self._listener.batch_wanted(id(batches._dataset), not batches._num_yielded)

    def _module_called(self, module: nn.Module, call: FrameType) -> None:
        if call.f_code is not self._call:
            return
        stack, frame = [], call.f_back
        while frame and frame.f_code is not self._call:
            stack.append((id(frame.f_code), frame.f_lineno))
            frame = frame.f_back
        if frame or next(parameters_in(module), None) is None:  # a layer; or a loss, a metric or a transform
            self._inner[id(module)] = weakref.ref(module, partial(self._inner.pop, id(module)))
        else:
            variables = locals_of(call)
            args, kwargs = variables["args"], variables["kwargs"]
            batch = (*args, kwargs) if args and kwargs else args or kwargs
            self._listener.model_called(module, hash((id(module), *stack)), batch)


def _is_the_loop() -> bool:
    """Whether a sign comes from the loop itself, at a time when a step can begin or end."""
    if threading.current_thread() is not threading.main_thread() or torch.utils.data.get_worker_info():
        return False
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (in_backward() or is_captured or torch._C._get_tracing_state())
