"""Everything besides its arguments that a call depends on, taken before it runs and put back for a replay."""

import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as torch_module

from memcallbacks.planning.recompute.operators import storages_of
from memcallbacks.planning.recompute.snapshots import Snapshot
from memcallbacks.planning.recompute.tensors import tensors_among

_ATTENTION = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}
_GLOBAL_HOOKS = [hooks for name, hooks in vars(torch_module).items() if name.startswith("_global_forward")]
_GLOBAL_GENERATORS = [random._inst, np.random.mtrand._rand]  # type: ignore[attr-defined]


def generators_for(devices: Iterable[torch.device], values: Iterable[Any] = ()) -> list[Any]:
    """Torch's default generators for the CPU and these devices, and any generator in or among the values."""
    generators = [torch.default_generator, *Snapshot(list(values)).generators()]
    for device in set(devices):
        if device.type == "mps":
            generators.append(torch.mps._get_default_mps_generator())
        elif device.type != "cpu":
            generators.append(torch.get_device_module(device).default_generators[device.index])
    return generators


class RandomState(Snapshot):
    """The state of some generators and, for running Python again, of Python's and NumPy's global ones."""

    def __init__(self, generators: list[Any], *, python: bool = True) -> None:
        super().__init__([*generators, *_GLOBAL_GENERATORS] if python else generators)


class KernelState:
    """What decides which kernels run: autocast, `sdpa_kernel`, and the overrides of subclasses and modes."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._devices = devices
        kinds = {"cpu", *(device.type for device in devices)}
        self._attention = [backend for backend, is_enabled in _ATTENTION.items() if is_enabled()]
        # `backward()` on a subclass, or under `torch.device(...)`, runs with that very override turned off.
        self._overrides = torch._C._is_torch_function_enabled()
        self._modes = torch.overrides._get_current_function_mode_stack()
        self._cached = torch.is_autocast_cache_enabled()
        self._kinds = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
            if torch.amp.is_autocast_available(kind)
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            if vars(self) != vars(present := KernelState(self._devices)):
                if self._overrides:
                    stack.enter_context(torch._C._EnableTorchFunction())
                for mode in self._modes:
                    if mode not in present._modes:
                        torch.overrides._push_mode(mode)
                        stack.callback(torch.overrides._pop_mode)
                stack.enter_context(sdpa_kernel(self._attention))
                for kind, dtype, enabled in self._kinds:
                    stack.enter_context(torch.autocast(kind, dtype, enabled, self._cached))
            yield


class ModuleState(Snapshot):
    """What a module and all below it hold, hooks included, and what the objects among its arguments hold.

    BatchNorm changes its statistics without a trace in their version, so a replay gets copies of all buffers.
    """

    def __init__(self, module: nn.Module, arguments: Collection[Any], *, copy_buffers: bool = True) -> None:
        super().__init__()
        self.own: list[torch.Tensor] = []  # parameters, and tensors that are attributes
        self.copied: set[object] = set()  # the storages of the buffers
        copies: dict[int, torch.Tensor] = {}
        modules = [*module.modules()]
        for inner in modules:
            if buffers := inner._buffers:
                for buffer in tensors_among(buffers.values()) if copy_buffers else ():
                    if id(buffer) not in copies:
                        self.copied |= storages_of([buffer])
                        copies[id(buffer)] = buffer.detach().clone().requires_grad_(buffer.requires_grad)
                self.pretend(buffers, {name: copies.get(id(buffer)) for name, buffer in buffers.items()})
            values: tuple[Any, ...] = (*inner._parameters.values(), *vars(inner).values())
            self.own += [value for value in values if issubclass(type(value), torch.Tensor)]
        self.add([*map(vars, modules), *arguments])

    def add_globals(self, devices: set[torch.device]) -> None:
        self.add((*_GLOBAL_HOOKS, *_GLOBAL_GENERATORS, *generators_for(devices)))
