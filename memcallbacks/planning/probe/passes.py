"""Profiles a live model with three passes.

1. `warm_up`: a whole step, which makes the optimizer's state and finds what cannot be run twice.
2. `no_save`: a forward pass that saves nothing, which shows when Python lets go of each tensor.
3. `measured`: the whole step that is measured.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from memcallbacks.capture.tensors.blocks import cpu_blocks
from memcallbacks.capture.tensors.extents import Extents
from memcallbacks.capture.tensors.scan import scan
from memcallbacks.errors import PlanError
from memcallbacks.planning.probe.gradients import gradients_on_host
from memcallbacks.planning.probe.marks import Marker
from memcallbacks.planning.probe.observers import CallObserver, Inspector, Observer, OpObserver
from memcallbacks.planning.probe.preserve import parameters_of, preserved, state_of, storages_by_address
from memcallbacks.planning.probe.recording import recording_on
from memcallbacks.planning.probe.to_step import Pass, Passes, Saved, assemble
from memcallbacks.planning.recompute.patching import Handle
from memcallbacks.planning.recompute.state import RandomState
from memcallbacks.planning.recompute.tensors import Fingerprint, detached, is_plain
from memcallbacks.planning.search.step import StepProfile

ZERO_GRAD = ("before_forward", "before_backward", "never")


@dataclass
class Probe:
    """What is needed to run one training step of a model."""

    model: nn.Module
    loss: Callable[[Any], torch.Tensor]
    optimizers: Sequence[Any]
    device: torch.device
    level: Literal["module", "op"] = "module"
    zero_grad: str = "before_forward"

    def profile(self, batch: Any) -> tuple[StepProfile, dict[str, int]]:
        """The step, and how often it calls each module, in the order of their first calls."""
        with gradients_on_host(parameters_of(self.model, self.optimizers), self.device):
            return self._profile(batch)

    def _profile(self, batch: Any) -> tuple[StepProfile, dict[str, int]]:
        gc.collect()
        marker = Marker(self.device)
        base_bytes = self._allocated_bytes()
        before = self._state_sizes()

        with (
            preserved(self.model, self.optimizers, batch, self.device) as random,
            recording_on(self.device) as trace,
        ):
            passes = self._passes(batch, marker, random)
            if len(passes.warm_up.saves) != len(passes.measured.saves):  # its very first step is special
                passes = self._passes(batch, marker, random)
            # Some old state, such as the CPU's gradients, is only set aside, where training would free it.
            base_bytes -= sum(before[address] for address in before.keys() - self._state_sizes().keys())

        warm_up, no_save, measured = passes.warm_up, passes.no_save, passes.measured
        save_counts = {len(each.saves) for each in (warm_up, no_save, measured)}
        if len(no_save.marks) != len(measured.marks) or len(save_counts) > 1:
            raise PlanError(
                "Two forward passes over the same batch, with the same random state, took different paths. "
                "A plan needs a step that repeats: let `loss` use only the batch that it is given."
            )
        return assemble(self.model, passes, marker, trace, base_bytes), dict(passes.observer.progress.calls)

    def _passes(self, batch: Any, marker: Marker, random: RandomState) -> Passes:
        observe = CallObserver if self.level == "module" else OpObserver
        inspector, observer = (Inspector if self.level == "module" else OpObserver)(marker), observe(marker)
        random.restore()
        warm_up = self._run(batch, _Saver(inspector, fingerprinted=True))
        # What backward does not release in the usual way is no plan's to drop.
        odd = {index for index, saved in enumerate(warm_up.saves) if saved.early or not saved.released}
        random.restore()
        no_save = self._run(batch, _Saver(observe(marker), keep=odd))
        random.restore()
        return Passes(inspector, observer, warm_up, no_save, self._run(batch, _Saver(observer)))

    def _allocated_bytes(self) -> int:
        if self.device.type != "cpu":
            return torch.get_device_module(self.device).memory_allocated(self.device)
        extents = Extents(lambda address, size: None)  # which counts overlapping storages once
        _, sizes = extents.add(cpu_blocks(scan().tensors))
        extents.clear()
        return int(sizes.sum())

    def _state_sizes(self) -> dict[int, int]:
        storages = storages_by_address(state_of(self.model, self.optimizers))
        return {address: s.nbytes() for (device, address), s in storages.items() if device == self.device}

    def _run(self, batch: Any, saver: "_Saver") -> Pass:
        observer, marker = saver.observer, saver.observer.marker
        modules = {n: m for n, m in self.model.named_modules() if not isinstance(m, torch.jit.ScriptModule)}
        self._zero_grad_at("before_forward")
        start = marker.mark()
        with Handle(observer, modules), torch.enable_grad(), saved_tensors_hooks(saver.pack, saver.unpack):
            loss = _checked(self.loss(batch))
        forward_end = marker.mark()
        if not observer.progress.calls:
            raise PlanError("`loss` called no module of `model`. Pass the model that it uses, not a copy.")
        observer.after_forward()
        if saver.keep is None:
            self._zero_grad_at("before_backward")
            saver.phase = "backward"
            loss.backward()
            saver.phase = "over"
            marker.mark()
            for optimizer in self.optimizers:
                optimizer.step()
        return Pass(marker.marks[start.index : forward_end.index + 1], marker.mark(), saver.saves)

    def _zero_grad_at(self, moment: str) -> None:
        if moment == self.zero_grad:
            for parameter in parameters_of(self.model, self.optimizers):
                parameter.grad = None


def _checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise PlanError(f"`loss` must run a forward pass and return the loss, a single number, not {found}.")
    if not loss.requires_grad:
        raise PlanError("The loss has no gradient. Do not detach it, and leave some parameters unfrozen.")
    return loss


class _Saver:
    """Marks when each saved tensor is packed, first unpacked and released. With `keep`, it drops others."""

    def __init__(
        self, observer: Observer, *, keep: set[int] | None = None, fingerprinted: bool = False
    ) -> None:
        self.observer, self.keep, self.fingerprinted = observer, keep, fingerprinted
        self.phase = "forward"
        self.saves: list[Saved] = []

    def pack(self, tensor: torch.Tensor) -> "_SavedTensor":
        self.observer.before_save()
        with self.observer.marker.pause([tensor]) as mark:
            kept = self.keep is None or len(self.saves) in self.keep or not is_plain(tensor)
            self.saves.append(saved := Saved(mark))
            fingerprint = Fingerprint(tensor) if self.fingerprinted and is_plain(tensor) else None
            return _SavedTensor(self, saved, detached(tensor) if kept else None, fingerprint)

    def unpack(self, packed: "_SavedTensor") -> torch.Tensor:
        if packed.tensor is None:
            raise PlanError("`loss` takes gradients in some passes only. A plan needs a step that repeats.")
        if self.phase == "forward":
            packed.saved.early = True
        elif packed.saved.unpacked is None:
            packed.saved.unpacked = self.observer.marker.mark()
        if packed.fingerprint and not packed.fingerprint.matches(Fingerprint(packed.tensor)):
            packed.saved.rewritten = True
        return packed.tensor


@dataclass
class _SavedTensor:
    """What autograd keeps during a pass. It marks the moment at which backward releases it."""

    saver: _Saver
    saved: Saved
    tensor: torch.Tensor | None
    fingerprint: Fingerprint | None

    def __del__(self) -> None:
        if self.saver.phase == "backward":
            self.saved.released = self.saver.observer.marker.mark()
