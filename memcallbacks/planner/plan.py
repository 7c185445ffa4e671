"""A checkpoint plan: what it promises, how it is stored, and how it is put on a model."""

import hashlib
import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

from memcallbacks.errors import FormatError
from memcallbacks.recompute.module_spans import ModuleRecomputer
from memcallbacks.recompute.op_spans import OpRecomputer
from memcallbacks.recompute.patching import Handle, check_unplanned
from memcallbacks.recompute.safety import bare_model, is_unit
from memcallbacks.reports.frontier import describe_plan, plot_frontier
from memcallbacks.solvers.errors import PlanError
from memcallbacks.solvers.pieces import ModuleSpan, OpSpan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMAT, _VERSION = "memcallbacks-plan", 1


@dataclass(frozen=True, repr=False)
class Plan:
    """What to recompute, as made by `plan_checkpoints` or read by `load_plan`.

    Peaks are absolute levels of a whole step, like the tracker's `peak_bytes`. `estimated` says that they
    were extrapolated from smaller batches, and `approximate` that a cap on the search may have hidden a
    better plan. Times are those of the machine that made the plan.
    """

    level: str
    budget_bytes: int | None
    baseline_peak_bytes: int
    predicted_peak_bytes: int
    predicted_extra_time_s: float
    step_time_s: float
    estimated: bool
    approximate: bool
    _spans: tuple[Any, ...]
    _modules: dict[str, tuple[str, int]]  # name: class, and calls in a step
    _parameters: str  # a digest of their names and shapes
    _frontier: tuple[tuple[int, float], ...]
    _refusals: dict[str, str]

    @property
    def predicted_extra_time_fraction(self) -> float:
        """The extra time as a share of a plain step's: 0.2 is a step that takes 20% longer."""
        return self.predicted_extra_time_s / self.step_time_s

    @property
    def recomputed(self) -> list[str]:
        """One line for each span that is redone, in forward order."""
        return [str(span) for span in self._spans]

    def apply(self, model: nn.Module) -> Handle:
        """Recompute by this plan until the handle's `remove()`, or until its `with` block ends.

        Raises `PlanError` if the plan was made for another model, or cannot be run safely on this one.
        """
        model = bare_model(model)
        check_unplanned(model)
        modules = self._modules_in(model)
        calls = {name: count for name, (_, count) in self._modules.items()}
        recomputer = ModuleRecomputer if self.level == "module" else OpRecomputer
        return Handle(recomputer(model, self._spans, calls), modules)

    def frontier(self) -> pd.DataFrame:
        """The best plans, by rising `peak_bytes` and falling `extra_time_s`. This one is `chosen`."""
        peaks, seconds = zip(*self._frontier, strict=True)
        table = pd.DataFrame({"peak_bytes": pd.array(peaks, dtype="Int64"), "extra_time_s": seconds})
        table["extra_time_fraction"] = table["extra_time_s"] / self.step_time_s
        table["chosen"] = [peak == self.predicted_peak_bytes for peak in peaks]
        return table

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the frontier, with this plan and its budget marked."""
        return plot_frontier(self.frontier(), self.budget_bytes, ax)

    def save(self, path: str | os.PathLike) -> None:
        """Write the plan as JSON, for `load_plan`."""
        stored = {field.name.lstrip("_"): getattr(self, field.name) for field in fields(self)}
        stored["spans"] = [span._asdict() for span in self._spans]
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps({"format": _FORMAT, "version": _VERSION, **stored}) + "\n", "utf-8")

    def __repr__(self) -> str:
        return describe_plan(self, self._refusals)

    def _modules_in(self, model: nn.Module) -> dict[str, nn.Module]:
        present = dict(model.named_modules())
        for name, (kind, _) in self._modules.items():
            if name not in present or (name and class_name(present[name]) != kind):
                found = f"a {class_name(present[name])}" if name in present else "no such module"
                raise _misfit(f"it expects {name!r} to be a {kind}, and there is {found}")
        if parameter_digest(model) != self._parameters:
            raise _misfit("the names or shapes of the parameters differ")
        return {name: present[name] for name in self._modules}


def _misfit(reason: str) -> PlanError:
    return PlanError(
        f"The plan does not fit this model: {reason}. Apply it to the one it was made for, or plan again."
    )


def class_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP" if is_unit(module) else "")


def parameter_digest(model: nn.Module) -> str:
    shapes = sorted((name, list(parameter.shape)) for name, parameter in model.named_parameters())
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16]


def load_plan(path: str | os.PathLike) -> Plan:
    """Read a plan that `Plan.save` wrote. Raises `FormatError` for any other file."""
    try:
        stored = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise FormatError(f"{path} is not a checkpoint plan. Plans are written by plan.save(path).")
    if stored.get("version") != _VERSION:
        raise FormatError(
            f"{path} is a plan of format version {stored.get('version')!r}, and this memcallbacks reads "
            f"version {_VERSION}. Upgrade it, or plan again."
        )
    try:
        return _parse(stored)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is a damaged plan ({error!r}). Plan again.") from error


def _parse(stored: dict[str, Any]) -> Plan:
    modules = {name: (str(kind), int(count)) for name, (kind, count) in stored["modules"].items()}

    def call(name: str, occurrence: int) -> tuple[str, int]:
        if occurrence not in range(modules[name][1]):
            raise ValueError(f"{name} has no call {occurrence}")
        return name, occurrence

    def module_span(span: dict[str, Any]) -> ModuleSpan:
        first, *others = span["calls"]
        return ModuleSpan(tuple(call(*member) for member in (first, *others)))

    def op_span(span: dict[str, Any]) -> OpSpan:
        ops, redone = (tuple(map(str, span[key])) for key in ("ops", "redone"))
        return OpSpan(
            call(*span["scope"]), int(span["first"]), int(span["last"]), ops, redone, str(span["module"])
        )

    if not stored["frontier"] or not float(stored["step_time_s"]) > 0:
        raise ValueError("it has no frontier or no step time")
    return Plan(
        level=stored["level"],
        budget_bytes=None if stored["budget_bytes"] is None else int(stored["budget_bytes"]),
        baseline_peak_bytes=int(stored["baseline_peak_bytes"]),
        predicted_peak_bytes=int(stored["predicted_peak_bytes"]),
        predicted_extra_time_s=float(stored["predicted_extra_time_s"]),
        step_time_s=float(stored["step_time_s"]),
        estimated=bool(stored["estimated"]),
        approximate=bool(stored["approximate"]),
        _spans=tuple(map({"module": module_span, "op": op_span}[stored["level"]], stored["spans"])),
        _modules=modules,
        _parameters=str(stored["parameters"]),
        _frontier=tuple((int(peak), float(seconds)) for peak, seconds in stored["frontier"]),
        _refusals={name: str(reason) for name, reason in stored["refusals"].items()},
    )
