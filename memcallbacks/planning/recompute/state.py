"""Everything besides its arguments that a call depends on, taken before it runs and put back for a replay."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memcallbacks.planning.recompute.tensors import VersionCheck, unobserved

_ATTENTION = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


def generators_for(devices: Iterable[torch.device], values: Iterable[Any] = ()) -> list[torch.Generator]:
    """The default generators of the CPU and of these devices, and any among the values."""
    generators = [torch.default_generator, *(value for value in values if type(value) is torch.Generator)]
    for device in set(devices):
        if device.type == "mps":
            generators.append(torch.mps._get_default_mps_generator())
        elif device.type != "cpu":
            generators.append(torch.get_device_module(device).default_generators[device.index])
    return generators


class RandomState:
    """The state of torch's generators and, for running Python again, of Python's and NumPy's."""

    def __init__(self, generators: list[torch.Generator], *, python: bool = True) -> None:
        self._generators = generators
        with unobserved():
            # As bytes, the states stay out of the allocator that is being budgeted.
            self._states = [bytearray(generator.get_state().numpy().data) for generator in generators]
        self._python = (random.getstate(), np.random.get_state(legacy=False)) if python else None

    def has_moved(self) -> bool:
        present = RandomState(self._generators, python=self._python is not None)
        return present._states != self._states or present._python_facts() != self._python_facts()

    def _python_facts(self) -> Any:
        return self._python and (self._python[0], _comparable(self._python[1]))

    def restore(self) -> None:
        with unobserved():
            for generator, state in zip(self._generators, self._states, strict=True):
                generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
        if self._python:
            random.setstate(self._python[0])
            np.random.set_state(self._python[1])

    @contextmanager
    def restored(self) -> Iterator[None]:
        present = RandomState(self._generators, python=self._python is not None)
        self.restore()
        try:
            yield
        finally:
            present.restore()


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


class KernelState:
    """What decides which kernels run: autocast, and the attention backends that `sdpa_kernel` allows."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._devices = devices
        kinds = {"cpu", *(device.type for device in devices)}
        self._attention = [backend for backend, is_enabled in _ATTENTION.items() if is_enabled()]
        self._cached = torch.is_autocast_cache_enabled()
        self._kinds = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
            if torch.amp.is_autocast_available(kind)
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            if vars(self) != vars(KernelState(self._devices)):
                stack.enter_context(sdpa_kernel(self._attention))
                for kind, dtype, enabled in self._kinds:
                    stack.enter_context(torch.autocast(kind, dtype, enabled, self._cached))
            yield


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """A copy that later assignments, and changes to the module's own lists and dicts, do not reach."""
    return {name: v.copy() if type(v) in (dict, list, set) else v for name, v in vars(module).items()}


class ModuleState:
    """The attributes of a module and of all below it, with copies of their buffers.

    A replay works on these, so it sees what the first run saw, and what it changes is thrown away.
    BatchNorm changes its statistics without a trace in their version, so every buffer is copied.
    """

    def __init__(self, module: nn.Module) -> None:
        self._modules = [(inner, attributes_of(inner)) for inner in module.modules()]
        self.version_checks: list[VersionCheck] = []
        self.devices: set[torch.device] = set()
        self.generators: list[torch.Generator] = []
        copies: dict[int, torch.Tensor] = {}
        for _, attributes in self._modules:
            buffers = attributes["_buffers"]
            for name, buffer in buffers.items():
                if buffer is not None:
                    if id(buffer) not in copies:
                        copies[id(buffer)] = buffer.detach().clone().requires_grad_(buffer.requires_grad)
                    buffers[name] = copies[id(buffer)]
            for value in (*attributes["_parameters"].values(), *attributes.values()):
                if issubclass(type(value), torch.Tensor):
                    self.version_checks.append(VersionCheck(value))
                    self.devices.add(value.device)
                elif type(value) is torch.Generator:
                    self.generators.append(value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        present = [(module, vars(module)) for module, _ in self._modules]
        _install(self._modules)
        try:
            yield
        finally:
            _install(present)


def _install(modules: list[tuple[nn.Module, dict[str, Any]]]) -> None:
    for module, attributes in modules:
        object.__setattr__(module, "__dict__", attributes)
