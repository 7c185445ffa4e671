"""From a live model to a plan: check the arguments, profile the step, and search."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from memcallbacks import progress
from memcallbacks.capture.objects import has_base
from memcallbacks.capture.tensors.nests import tensors_in
from memcallbacks.errors import PlanError, UsageError, check_choice, warn
from memcallbacks.planning.choice import LEVELS, Profile, Search
from memcallbacks.planning.plan import Plan
from memcallbacks.planning.probe.passes import ZERO_GRAD, Probe, Step
from memcallbacks.planning.recompute.patching import check_unplanned
from memcallbacks.planning.recompute.safety import bare_model
from memcallbacks.planning.search.extrapolation import extrapolate
from memcallbacks.units import parse_size


def plan_checkpoints(
    model: nn.Module,
    loss: Callable[[Any], torch.Tensor],
    batch: Any,
    *,
    budget: int | str | None = None,
    optimizer: Any = None,
    level: str = "module",
    minimize: str = "time",
    probe_batches: Sequence[Any] | None = None,
    zero_grad: str | None = None,
    verbose: bool = True,
) -> Plan:
    """Find the cheapest recomputation that keeps a training step within a budget.

    It runs a few steps that keep no activations, so the plain step need not fit. Then it puts weights,
    gradients, buffers, optimizer state and random state back.

    Args:
        model: The model, on its device and in training mode.
        loss: Takes a batch, runs one forward pass and returns the loss. Put any autocast inside it.
        batch: The largest batch that training will see.
        budget: The whole step's peak, weights and optimizer state included: bytes, or text such as "6GiB".
            None asks for the lowest peak.
        optimizer: One or a list. Without it, its state and its step are not counted.
        level: "module" reruns spans of module calls. "op" reruns single operators, which is finer, but
            needs the same operators in every step.
        minimize: "time" as it is on this machine, or the "flops" that are redone, and only then the time.
        probe_batches: Two smaller batches of different sizes to run in place of `batch`, to plan for a
            larger device than this one. The plan is then `estimated`.
        zero_grad: When the loop frees the last step's gradients: "before_forward", "before_backward", or
            "never" if it accumulates them or fills them with zeros. The default is "before_backward" for a
            LightningModule, "never" for a fastai optimizer, and otherwise "before_forward".
        verbose: Show a progress bar on a terminal.

    Raises:
        BudgetError: If no plan meets the budget. It gives the lowest peak that can be met.
        PlanError: If the model cannot be recomputed safely.

    Example:
        plan = plan_checkpoints(model, lambda x: model(x).mean(), batch, budget="6GiB", optimizer=optimizer)
        with plan.apply(model):
            train()
    """
    budget_bytes = None if budget is None else parse_size(budget)
    check_choice("minimize", minimize, ("time", "flops"))
    probe = make_probe(model, loss, optimizer, level, zero_grad)
    probe.counts_flops = minimize == "flops"
    with progress.shown(verbose):
        return Search(profile(probe, batch, probe_batches)).plan(budget_bytes)


def make_probe(model: nn.Module, loss: Any, optimizer: Any, level: Any, zero_grad: str | None) -> Probe:
    if not callable(loss):
        raise UsageError(f"`loss` must be a function from a batch to the loss, not {type(loss).__name__}.")
    probe = probe_of(model, lambda batch, backward: backward(loss(batch)), optimizer, level, zero_grad)
    if not any(module.training for module in model.modules()):
        warn("the model is in eval mode, and a plan only suits the mode it is made in. Call model.train().")
    return probe


def probe_of(model: nn.Module, step: Step, optimizer: Any, level: Any, zero_grad: str | None) -> Probe:
    model = bare_model(model)
    check_unplanned(model)
    optimizers = _optimizers(optimizer)
    zero_grad = _usual_zero_grad(model, optimizers) if zero_grad is None else zero_grad
    check_choice("level", level, tuple(LEVELS))
    check_choice("zero_grad", zero_grad, ZERO_GRAD)
    return Probe(model, step, optimizers, device_of(model), level, zero_grad)


def device_of(model: nn.Module) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise PlanError("The model has lazy modules that are not set up yet. Run one forward pass first.")
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"} or {torch.device("cpu")}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        names = ", ".join(sorted(map(str, devices)))
        raise PlanError(f"A plan is for a model on the CPU or on one CUDA device. This one is on {names}.")
    device = devices.pop()
    if device.type == "cuda" and (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise PlanError(f"The {allocator} allocator reports no single allocations. Plan with the native one.")
    return device


def _usual_zero_grad(model: nn.Module, optimizers: list[Any]) -> str:
    """When the framework in use frees the last step's gradients."""
    if any(has_base(type(optimizer), "fastai.optimizer.Optimizer") for optimizer in optimizers):
        return "never"  # it fills gradients with zeros
    return "before_backward" if has_base(type(model), "LightningModule") else "before_forward"


def _optimizers(given: Any) -> list[Any]:
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    # The wrappers of Lightning and Accelerate step only within their own loops.
    optimizers = [getattr(optimizer, "optimizer", optimizer) for optimizer in listed]
    for optimizer in optimizers:
        if not all(hasattr(optimizer, name) for name in ("step", "state", "param_groups")):
            raise UsageError(f"`optimizer` must be an optimizer or a list, not {type(optimizer).__name__}.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise PlanError(
                "LBFGS runs many passes in a step. Plan without it, and leave room for its history."
            )
    return list(dict.fromkeys(optimizers))


def profile(probe: Probe, batch: Any, probe_batches: Sequence[Any] | None = None) -> Profile:
    if probe_batches is None:
        try:
            return Profile(probe, *probe.profile(batch), estimated=False)
        except torch.OutOfMemoryError as error:
            raise PlanError(
                "The step does not fit even with no activations kept, so no plan can make it fit. Use a "
                "smaller batch, or give two as probe_batches= to plan for a larger device."
            ) from error
    if not isinstance(probe_batches, list | tuple) or len(probe_batches) != 2:
        raise UsageError("probe_batches must be a list of two batches, each smaller than `batch`.")
    small, large = sorted(probe_batches, key=_size_of)
    sizes = _size_of(small), _size_of(large), _size_of(batch)
    if not 0 < sizes[0] < sizes[1] <= sizes[2]:
        raise UsageError(
            f"probe_batches must differ in size and be no larger than `batch`, but their tensors have "
            f"{sizes[0]} and {sizes[1]} elements, and those of `batch` {sizes[2]}."
        )
    (small_step, _), (large_step, calls) = probe.profile(small), probe.profile(large)
    if _switches_kernels(batch, probe):  # the full batch's have another workspace
        try:
            torch.set_num_threads(2)
            small_step = probe.profile(small)[0].timed_as(small_step)
            large_step = probe.profile(large)[0].timed_as(large_step)
        finally:
            torch.set_num_threads(1)
    return Profile(probe, extrapolate(small_step, large_step, sizes), calls, estimated=True)


def _switches_kernels(batch: Any, probe: Probe) -> bool:
    """Whether small batches need a second thread to run the convolution kernels that this one will.

    On one CPU thread, torch hands 1x1 convolutions to oneDNN only from 16 samples up; on more, always.
    """
    convolutions = [module for module in probe.model.modules() if isinstance(module, nn.modules.conv._ConvNd)]
    return (
        probe.device.type == "cpu"
        and torch.get_num_threads() == 1
        and any(tensor.ndim and len(tensor) >= 16 for _, tensor in tensors_in(batch, ""))
        and any(set(module.kernel_size[-2:]) == {1} for module in convolutions)  # threads add workspace
    )


def _size_of(batch: Any) -> int:
    return sum(tensor.numel() for _, tensor in tensors_in(batch, ""))
