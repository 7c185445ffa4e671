"""Profiles a live model with three passes and a timing. None of them keeps its activations for backward.

1. `warm_up`: a whole step, which makes the optimizer's state and finds what cannot be run twice.
2. `timed`: a forward pass, as a second timing. It also counts the FLOPs, if they are wanted.
3. `measured`: the whole step that is measured.

Recording and watching slow these down, so `time_step` then runs the step without either.
"""

import gc
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from memcallbacks.capture.tensors.blocks import cpu_blocks
from memcallbacks.capture.tensors.extents import Extents
from memcallbacks.capture.tensors.parallel import buckets_of, data_parallel_wrappers
from memcallbacks.capture.tensors.scan import gradient_of, scan
from memcallbacks.capture.tensors.storages import parts_of
from memcallbacks.errors import PlanError
from memcallbacks.planning.probe.backups import Backup, backups
from memcallbacks.planning.probe.flops import FlopCounter
from memcallbacks.planning.probe.gradients import gradients_away
from memcallbacks.planning.probe.marks import Mark, Marker
from memcallbacks.planning.probe.observers import CallObserver, Inspector, Observer, OpObserver
from memcallbacks.planning.probe.preserve import parameters_of, preserved, state_of, storages_by_address
from memcallbacks.planning.probe.recording import recording_on
from memcallbacks.planning.probe.saver import Saver
from memcallbacks.planning.probe.sharded import gathered_parameters, unreduced_bytes
from memcallbacks.planning.probe.timing import time_step
from memcallbacks.planning.probe.to_step import Pass, Passes, assemble
from memcallbacks.planning.recompute.patching import Handle
from memcallbacks.planning.search.step import StepProfile

ZERO_GRAD = ("before_forward", "before_backward", "never")

Backward = Callable[[Any], None]
Step = Callable[[Any, Backward], None]  # it runs a batch's forward pass, and hands the loss to `Backward`


class Skipped(PlanError):
    """The step left its batch out, and ran no backward pass."""


@dataclass
class Probe:
    """What is needed to run one training step of a model. `owners` are other objects that it may change."""

    model: nn.Module
    step: Step
    optimizers: Sequence[Any]
    device: torch.device
    level: Literal["module", "op"] = "module"
    zero_grad: str = "before_forward"
    owners: Sequence[Any] = ()
    counts_flops: bool = False

    def profile(self, batch: Any) -> tuple[StepProfile, dict[str, int]]:
        """The step, and how often it calls each module, in the order of their first calls."""
        marker, base_bytes = Marker(self.device), unreduced_bytes(self.model)
        with self._backing_up() as backup:
            gc.collect()
            base_bytes += self._allocated_bytes()
            before = self._state_sizes()
            with self._preserved(batch, backup) as reset:
                with recording_on(self.device) as trace:
                    passes = self._passes(batch, marker, backup, reset)
                    if len(passes.warm_up.saves) != len(passes.measured.saves):  # its first step is special
                        passes = self._passes(batch, marker, backup, reset)
                # Some old state, such as a module's last output, is only set aside, where training frees it.
                base_bytes -= sum(before[address] for address in before.keys() - self._state_sizes().keys())
                _check_repeats(passes)
                timing = time_step(partial(self._run, batch), reset, self.model, passes, backup)
        step = assemble(self.model, passes, marker, trace, base_bytes, timing)
        return step, dict(passes.observer.progress.calls)

    @contextmanager
    def rehearsal(self, batch: Any, *, keeps_activations: bool) -> Iterator[Callable[[], None]]:
        """A function that runs one step. All that it changes is put back at the end of the block."""

        def backward(loss: torch.Tensor) -> None:
            self._zero_grad_at("before_backward")
            loss.backward()

        def run() -> None:
            reset()
            self._zero_grad_at("before_forward")
            with torch.enable_grad():
                self.step(batch, backward)
            for optimizer in self.optimizers:
                optimizer.step()

        def run_without_activations() -> None:
            reset()
            observer = CallObserver(Marker(self.device))
            with closing(Saver(observer, backup, self.model, set(), watchful=False)) as saver:
                self._run(batch, saver, is_whole=True)

        with self._backing_up() as backup, self._preserved(batch, backup) as reset:
            yield run if keeps_activations else run_without_activations

    @contextmanager
    def _backing_up(self) -> Iterator[Backup]:
        parameters = [*parameters_of(self.model, self.optimizers), *gathered_parameters(self.model)]
        with backups() as backup, gradients_away(parameters, self.device, backup):
            yield backup

    def _preserved(self, batch: Any, backup: Backup) -> Any:
        return preserved(self.model, self.optimizers, self.owners, batch, self.device, backup)

    def _passes(self, batch: Any, marker: Marker, backup: Backup, reset: Callable[[], None]) -> Passes:
        observe = CallObserver if self.level == "module" else OpObserver
        inspector, observer = (Inspector if self.level == "module" else OpObserver)(marker), observe(marker)

        def run(observer: Observer, kept: set[int], *, is_whole: bool = True) -> Pass:
            reset()
            with closing(Saver(observer, backup, self.model, kept, watchful=observer is inspector)) as saver:
                return self._run(batch, saver, is_whole)

        warm_up = run(inspector, set())
        # What backward does not release in the usual way is no plan's to drop.
        odd = {index for index, saved in enumerate(warm_up.saves) if saved.early or not saved.released}
        with FlopCounter(marker) if self.counts_flops else nullcontext():
            timed = run(observe(marker), odd, is_whole=False)
        return Passes(inspector, observer, warm_up, timed, run(observer, odd))

    def _allocated_bytes(self) -> int:
        if self.device.type != "cpu":
            return torch.get_device_module(self.device).memory_allocated(self.device)
        extents = Extents(lambda address, size: None)  # which counts overlapping storages once
        buckets = (bucket for wrapper in data_parallel_wrappers() for bucket in buckets_of(wrapper))
        _, sizes = extents.add(cpu_blocks([*scan().tensors, *buckets]))
        extents.clear()
        return int(sizes.sum())

    def _state_sizes(self) -> dict[int, int]:
        storages = storages_by_address(state_of(self.model, self.optimizers))
        return {address: s.nbytes() for (device, address), s in storages.items() if device == self.device}

    def _run(self, batch: Any, saver: Saver, is_whole: bool, names: Container[str] | None = None) -> Pass:
        observer, marker = saver.observer, saver.marker
        modules = {n: m for n, m in self.model.named_modules() if not isinstance(m, torch.jit.ScriptModule)}
        modules = {name: module for name, module in modules.items() if names is None or name in names}
        forward_marks: list[Mark] = []

        def backward(loss: Any) -> None:
            if forward_marks:
                raise PlanError("The step runs two backward passes, and a plan is for a step with one.")
            watching.close()
            _check(loss)
            end = marker.mark()
            forward_marks.extend(marker.marks[start.index : end.index + 1])
            if not observer.progress.calls:
                raise PlanError(
                    "`loss` called no module of `model`. Pass the model that it uses, not a copy."
                )
            saver.look_again()
            observer.after_forward()
            if is_whole:
                self._zero_grad_at("before_backward")
                saver.phase = "backward"
                with torch.autograd.set_detect_anomaly(False):  # zeros for activations may well give NaN
                    loss.backward()
                saver.phase = "over"

        self._zero_grad_at("before_forward")
        start = marker.mark()
        with torch.enable_grad(), ExitStack() as watching:
            watching.enter_context(Handle(observer, modules))
            watching.enter_context(saved_tensors_hooks(saver.pack, saver.unpack))
            self.step(batch, backward)
        if not forward_marks:
            raise Skipped("The step ran no backward pass.")
        if is_whole:
            with marker.pause(), marker.aside():
                self._mend_gradients()
            for optimizer in self.optimizers:
                optimizer.step()
        return Pass(forward_marks, marker.mark(), saver.saves)

    @torch.no_grad()
    def _mend_gradients(self) -> None:
        """An optimizer that decomposes its gradients would raise on a NaN."""
        for gradient in map(gradient_of, parameters_of(self.model, self.optimizers)):
            for part in parts_of(gradient) if gradient is not None else ():
                part.tensor.nan_to_num_(0, 0, 0)

    def _zero_grad_at(self, moment: str) -> None:
        if moment == self.zero_grad:
            for parameter in parameters_of(self.model, self.optimizers):
                parameter.grad = None


def _check_repeats(passes: Passes) -> None:
    warm_up, timed, measured = passes.warm_up, passes.timed, passes.measured
    save_counts = {len(each.saves) for each in (warm_up, timed, measured)}
    if len(timed.marks) != len(measured.marks) or len(save_counts) > 1:
        raise PlanError(
            "Two forward passes over the same batch, with the same random state, took different paths. "
            "A plan needs a step that repeats: let it use only the batch that it is given."
        )


def _check(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise PlanError(f"`loss` must run a forward pass and return the loss, a single number, not {found}.")
    if not loss.requires_grad:
        raise PlanError("The loss has no gradient. Do not detach it, and leave some parameters unfrozen.")
