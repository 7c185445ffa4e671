"""What the callbacks for fastai 1 and 2 have in common: options, results, and what an export holds."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from memcallbacks.errors import UsageError
from memcallbacks.options import options_in
from memcallbacks.tracking.adapter import Adapter
from memcallbacks.tracking.frameworks import FASTAI, RefusesLightning, RefusesTransformers

NAME = "memory_tracker"  # of the learner's attribute that holds the callback


class BaseCallback(RefusesLightning, RefusesTransformers, Adapter):
    """Adds memory to fastai's epoch table, and keeps a run of every step at `learn.memory_tracker.results`.

    `cpu_used_mib` and `cpu_peaked_mib` are the process's RSS above the epoch's start, at its end and at its
    highest. `gpu_used_mib` and `gpu_peaked_mib` are the same for a GPU's allocated bytes, if training uses
    one. `peak_mib` is the most that tensors held at once.

    Leave `learn` out for `cbs=`; `callback_fns=` passes it by itself. The run is stored in `memory/` in
    `TensorBoardCallback`'s `log_dir`, or else in `learn.path`.
    """

    _framework = FASTAI
    _is_loaded = False  # from an export, and not trained since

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
        engine: str = "auto",
    ) -> None:
        if learn is not None and not hasattr(learn, "opt_func"):
            raise UsageError(f"{learn!r} is not a Learner. Pass options by keyword, as in trace='all'.")
        super().__init__(**options_in(locals()))
        if learn is not None:
            self._meet(learn)

    def _meet(self, learn: Any) -> None:
        """The constructor was given a learner."""

    def _continue_run(self, state: dict[str, Any]) -> None:
        """An exported learner may be anywhere by now, so its next fit chooses a folder anew."""
        self._tracker.directory.resume(state["run"])
        vars(self)["_is_loaded"] = True

    def __repr__(self) -> str:
        return type(self).__name__


def trained_by(learn: Any) -> tuple[list[Any], list[Any]]:
    return [learn.model], [] if getattr(learn, "opt", None) is None else [learn.opt]
