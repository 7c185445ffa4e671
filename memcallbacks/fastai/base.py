"""What the callbacks for fastai 1 and 2 have in common: options, results, and what an export holds."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch

from memcallbacks.errors import FormatError, UsageError
from memcallbacks.options import Options
from memcallbacks.run import Run, load
from memcallbacks.tracker import Tracker

NAME = "memory_tracker"  # of the learner's attribute that holds the callback


class BaseCallback:
    """Adds memory to fastai's epoch table, and keeps a run of every step at `learn.memory_tracker.results`.

    `cpu_used_mib` and `cpu_peaked_mib` are the process's RSS above the epoch's start, at its end and at its
    highest. `gpu_used_mib` and `gpu_peaked_mib` are the same for a GPU's allocated bytes, if training uses
    one. `peak_mib` is the most that tensors held at once.

    Args:
        learn: The learner, which `callback_fns=` passes by itself. Leave it out for `cbs=`.
        trace: The steps that get an operator trace: "auto", "all", "none", or step numbers.
        dirpath: The run's folder; by default `memory/` in `TensorBoardCallback`'s `log_dir`, else
            `memory_logs/version_N` in `learn.path`.
        devices: The devices to watch; by default those in use. `[]` keeps only the process's figures.
        reset_peaks: Reset the peak counters at each boundary, which makes every peak exact.
        python_heap: Add tracemalloc's figures, as `heap_used_mib` and `heap_peaked_mib`.
        driver_peak: Sample the GPU driver's figure for this process, and keep its peak per epoch.
        nvtx: Mark steps, phases and regions for Nsight Systems.
        verbose: Print the summary at the end of a fit, on rank 0.

    Raises:
        ValueError: If an argument is not valid.
    """

    _not_exported: tuple[str, ...] = ("_tracker", "_exported")

    def __init__(
        self,
        learn: Any = None,
        /,
        *,
        trace: str | Sequence[int] = "auto",
        dirpath: str | os.PathLike[str] | None = None,
        devices: Sequence[str | torch.device] | None = None,
        reset_peaks: bool = True,
        python_heap: bool = False,
        driver_peak: bool = False,
        nvtx: bool = False,
        verbose: bool = True,
    ) -> None:
        if learn is not None and not hasattr(learn, "opt_func"):
            raise UsageError(f"{learn!r} is not a Learner. Pass options by keyword, as in trace='all'.")
        options = Options(
            trace=trace,
            dirpath=dirpath,
            devices=devices,
            reset_peaks=reset_peaks,
            python_heap=python_heap,
            driver_peak=driver_peak,
            nvtx=nvtx,
            verbose=verbose,
        )
        self._tracker = Tracker(options)
        self._exported: dict[str, Any] | None = None  # where the run was when this callback was pickled
        if learn is not None:
            self._meet(learn)

    def _meet(self, learn: Any) -> None:
        """The constructor was given a learner."""

    @property
    def results(self) -> Run:
        """The run so far. On a loaded learner it is the run before the export, if its folder is there."""
        if self._exported and self._exported["path"]:
            with suppress(FormatError):
                return load(self._exported["path"])
        return self._tracker.results

    def __getstate__(self) -> dict[str, Any]:
        """The tracker goes as built-in types, so that an export does not depend on our private classes."""
        return {
            "options": vars(self._tracker.options),
            "run": self._exported or self._tracker.state(),
            "attributes": {key: value for key, value in vars(self).items() if key not in self._not_exported},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        tracker = Tracker(Options(**state["options"]))
        tracker.resume(state["run"])
        vars(self).update(state["attributes"], _tracker=tracker, _exported=state["run"])

    def __repr__(self) -> str:
        return type(self).__name__

    def _refuse_lightning(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"This {type(self).__name__} is for fastai. For Lightning, use "
            "`from memcallbacks import MemoryTrackerCallback`."
        )

    # The first hook that a Trainer calls, and what it does to a callback that is not in a list.
    setup = __getitem__ = _refuse_lightning
    state_key, on_exception = NAME, None  # it reads these around that hook


def models_and_optimizers(learn: Any) -> tuple[list[Any], list[Any]]:
    """Where fastai wraps a torch optimizer, the state is in the inner one."""
    optimizer = getattr(learn, "opt", None)
    return [learn.model], [] if optimizer is None else [getattr(optimizer, "opt", optimizer)]
