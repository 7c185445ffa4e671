"""The largest batch that fits a budget, from runs at smaller ones."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any

from memcallbacks.analysis.selection import highest, joined, required, traced_steps
from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.capture.patch import intercept
from memcallbacks.errors import BudgetError, FormatError, UsageError
from memcallbacks.options import is_index
from memcallbacks.planning.search.peak_curve import PeakCurve
from memcallbacks.run import Run, open_data
from memcallbacks.store.run_data import Filter
from memcallbacks.units import format_bytes, parse_size


class BatchSize(int):
    """A batch size, usable as any `int`, that also knows its `predicted_peak_bytes`."""

    _curve: PeakCurve

    @property
    def batch_size(self) -> int:
        return int(self)

    @property
    def predicted_peak_bytes(self) -> int:
        return self.peak_bytes_at(self)

    def peak_bytes_at(self, batch_size: int) -> int:
        """The predicted peak at any other batch size."""
        return self._curve.at(_checked_size(batch_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __deepcopy__(self, memo: Any = None) -> "BatchSize":
        return self

    __copy__ = __deepcopy__


@cache
def _have_it_saved_as_an_int() -> None:
    """Teach YAML and `torch.save` to write a batch size as a plain number, which their safe loaders take.

    `__reduce__` is not enough: it must name a callable, and `torch.load` allows none that gives an int.
    """
    with suppress(ImportError):
        import yaml

        for dumper in (yaml.Dumper, yaml.SafeDumper):
            dumper.add_representer(BatchSize, lambda dumper, size: dumper.represent_int(int(size)))
    with suppress(KeyError, AttributeError):
        torch_io = sys.modules["torch.serialization"]
        intercept(torch_io, "_save", lambda save, value, *rest, **named: save(_plain(value), *rest, **named))


def _plain(value: Any, depth: int = 6) -> Any:
    """The value with an int for each batch size in it. Only the containers that hold one are copied."""
    kind = type(value)
    if kind is BatchSize:
        return int(value)
    if not depth or not (issubclass(kind, dict) or kind in (list, tuple)):
        return value
    items = enumerate(value) if kind in (list, tuple) else dict.items(value)
    changed = {key: plain for key, item in items if (plain := _plain(item, depth - 1)) is not item}
    if not changed:
        return value
    copied = list(value) if kind is tuple else copy(value)
    for key, plain in changed.items():
        copied[key] = plain
    return tuple(copied) if kind is tuple else copied


def max_batch_size(
    runs: Mapping[int, Run] | Iterable[Run], budget: int | str, *, device: Any = None
) -> BatchSize:
    """The largest batch size whose predicted peak is within the budget. Nothing is run.

    The peak moves from one operator to another as the batch grows, so each operator's level is extended in
    a straight line of its own, through the two largest runs. On an accelerator the lines are of requested
    bytes, and the prediction adds the most that the allocator can round them up by.

    Args:
        runs: `{batch size: run}` for two or more sizes, each with traced steps. A list of runs will do if
            their batches were seen: then the size is the first dimension of the largest input tensor.
        budget: The peak to stay within on every rank and device: bytes, or text such as "22GiB".
        device: The device that the budget is for; by default the accelerators, or else the CPU.

    Raises:
        BudgetError: If not even one sample fits.

    Example:
        size = max_batch_size({4: small.results, 8: large.results}, "22GiB")
    """
    budget_bytes = parse_size(budget)
    where = Filter(None, device)
    if isinstance(runs, Mapping):
        by_size = {_checked_size(size): training_steps(run, where) for size, run in runs.items()}
    else:
        listed: Any = runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
        by_size = {_seen_size(steps): steps for steps in (training_steps(run, where) for run in listed)}
    if len(by_size) < 2:
        raise UsageError(f"Runs at two or more batch sizes are needed, and these are at {sorted(by_size)}.")

    small, large = sorted(by_size)[-2:]
    curve = PeakCurve(small, by_size[small], large, by_size[large])
    if (lowest := curve.at(1)) > budget_bytes:
        message = f"Not even a batch of 1 fits {format_bytes(budget_bytes)}: it needs {format_bytes(lowest)}."
        raise BudgetError(message, lowest)
    size = BatchSize(curve.largest_within(budget_bytes))
    size._curve = curve
    _have_it_saved_as_an_int()
    return size


def training_steps(run: Run, where: Filter, step: int | None = None) -> list[TracedStep]:
    """A run's traced steps on the devices that train: the accelerators, or else the CPU."""
    if not isinstance(run, Run):
        raise UsageError(f"Expected a run, not {type(run).__name__}. Pass `tracker.results` or `load(path)`.")
    steps = traced_steps(open_data(run), where, step)
    required(highest(steps))
    steps = [each for each in steps if each.device != "cpu" and len(each.ops)] or steps
    if whole := [each for each in steps if not each.has_lost_storages]:
        return whole
    raise FormatError(f"Step {steps[0].step} of {run.path} has lost its storages. Track the run again.")


def _seen_size(steps: list[TracedStep]) -> int:
    storages = joined("storages", steps)
    inputs = storages[(storages["category"] == "input") & storages["tensor_shape"].map(bool)]
    if inputs.empty:
        raise UsageError("A run does not show its batch size. Pass the runs as {batch size: run}.")
    return int(inputs["tensor_shape"].iloc[inputs["size_bytes"].argmax()][0])


def _checked_size(size: Any) -> int:
    if not is_index(size) or size < 1:
        raise UsageError(f"{size!r} is not a batch size. Pass a whole number from 1.")
    return int(size)
