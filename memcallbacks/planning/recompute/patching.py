"""Steps into the `forward` of single modules, leaving their classes, names and state as they are."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NoReturn

import torch
from torch import nn

from memcallbacks.capture.torch_private import in_backward
from memcallbacks.errors import PlanError
from memcallbacks.pickling import Portable
from memcallbacks.planning.recompute.caches import cache_parameters, call_without_cache
from memcallbacks.planning.recompute.safety import DATA_PARALLEL
from memcallbacks.planning.recompute.slots import PlanSpan, thread

CallId = tuple[str, int]  # a module's name, and how many of its calls came before in the step


class _Progress(threading.local):
    """How far one thread has got in its forward pass. A copy of the model starts afresh."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.busy = False  # inside a call that is being recorded
        self.tape: Any = None  # a weak reference to the one that the next call may continue

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class Interceptor(ABC):
    """Gets the calls of some modules in each forward pass that builds a graph."""

    cache_off = True  # whether Hugging Face models train without their cache

    def __init__(self, calls_per_step: dict[str, int]) -> None:
        self.calls_per_step = calls_per_step
        self.progress = _Progress()
        self.active = True

    @abstractmethod
    def intercept(self, call: CallId, forward: "Forward", args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def count(self, name: str) -> CallId:
        calls = self.progress.calls
        # The root may never be called, so one call too many is what shows that another step has begun.
        if calls[name] == self.calls_per_step.get(name):
            calls.clear()
        calls[name] += 1
        return name, calls[name] - 1


class Recomputer(Interceptor, Portable, Generic[PlanSpan]):
    """An interceptor that runs a plan's spans. It pickles them as a plan's JSON has them."""

    span_type: type[PlanSpan]

    def __init__(
        self,
        model: nn.Module,
        spans: Sequence[PlanSpan],
        calls_per_step: dict[str, int],
        *,
        cache_off: bool = True,
    ) -> None:
        super().__init__(calls_per_step)
        self.model, self.cache_off = model, cache_off
        self.spans: Sequence[PlanSpan] = spans
        self.checked: set[object] = set()  # on first use, as the model may be sharded after `install`

    @abstractmethod
    def check(self, span: PlanSpan) -> None:
        """Raise a `PlanError` if the span cannot be run safely on the model as it is now."""

    def install(self) -> "Handle":
        for span in self.spans:
            self.check(span)
        modules = {name: self.model.get_submodule(name) for name in self.calls_per_step}
        cached = {name: inner for name, inner in self.model.named_modules() if cache_parameters(inner)}
        return Handle(self, modules | cached)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("model", "calls_per_step", "active", "cache_off")}
        return state | {"spans": [span._asdict() for span in self.spans]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spans = [self.span_type(**span) for span in state["spans"]]
        Recomputer.__init__(self, state["model"], spans, state["calls_per_step"])
        self.active = state["active"]
        self.cache_off = state.get("cache_off", False)  # an older plan expects the cache's operators


class Forward(Portable):
    """Stands in for one module's `forward`. Unlike a closure, it can be pickled and deep-copied."""

    _kind = "forward"

    def __init__(self, interceptor: Interceptor, name: str, module: nn.Module) -> None:
        self.interceptor, self.name, self.module = interceptor, name, module
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own `forward`, where `inspect.signature` looks for it."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        cache_off = self.interceptor.cache_off and (self.interceptor.active or thread.replaying)
        if cache_parameters(self.module) and cache_off and torch.is_grad_enabled():
            return call_without_cache(self._run, self.module, args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if thread.replaying or in_backward() or not torch.is_grad_enabled() or not self.interceptor.active:
            return self.__wrapped__(*args, **kwargs)
        return self.interceptor.intercept(self.interceptor.count(self.name), self, args, kwargs)


class ReplicaGuard(Portable):
    """Stands in for the method that `nn.DataParallel` copies a module with."""

    _kind = "replica guard"

    def __call__(self) -> NoReturn:
        raise PlanError(DATA_PARALLEL)


REPLICA_GUARD = ReplicaGuard()


class Handle(Portable):
    """A plan at work on a model. `remove()`, or the end of a `with` block, restores the model."""

    _kind = "handle"

    def __init__(self, interceptor: Interceptor, modules: dict[str, nn.Module]) -> None:
        self._forwards = [Forward(interceptor, name, module) for name, module in modules.items()]
        interceptor.active = True
        for forward in self._forwards:
            vars(forward.module).update(forward=forward, _replicate_for_data_parallel=REPLICA_GUARD)

    def remove(self) -> None:
        """Restore the model, unless that is done. A graph that was built before can still be run backward."""
        while self._forwards:
            forward = self._forwards.pop()
            forward.interceptor.active = False  # whoever has wrapped it since will go on calling it
            attributes = vars(forward.module)
            attributes.pop("_replicate_for_data_parallel", None)
            if attributes.get("forward") is forward:
                del attributes["forward"]
                if forward.replaced:
                    attributes["forward"] = forward.replaced

    def _is_intact(self) -> bool:
        """Whether nothing has replaced a `forward` since, as `train()` does on some Hugging Face layers."""
        return all(vars(forward.module).get("forward") is forward for forward in self._forwards)

    def _installer(self) -> Callable[[], "Handle"]:
        """What applies the same plan again, without the checks, which walk the whole model."""
        modules = {forward.name: forward.module for forward in self._forwards}
        return partial(Handle, self._forwards[0].interceptor, modules)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def check_unplanned(model: nn.Module) -> None:
    for module in model.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, Forward) and forward.interceptor.active:
            raise PlanError("This model already has a plan applied. Call remove() on its handle first.")
