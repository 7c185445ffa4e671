"""The base of every adapter: its options, its results, and how it is pickled."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from memcallbacks import legacy
from memcallbacks.capture import engines
from memcallbacks.errors import UsageError
from memcallbacks.options import Options, options_in
from memcallbacks.run import Run
from memcallbacks.tracking.tracker import Tracker


class Adapter:
    """Translates one framework's events into calls of a `Tracker`."""

    _positional_error = "Pass the options by keyword, as in trace='all'."
    _is_added = False  # by `memcallbacks run`, to a script that does not expect it
    _not_pickled: tuple[str, ...] = ("_tracker",)  # any other needs a default in its class

    def __init__(
        self,
        *misplaced: Any,
        trace: str | Sequence[int] = "auto",
        dirpath: str | os.PathLike | None = None,
        devices: Sequence[str | torch.device] | None = None,
        reset_peaks: bool = True,
        python_heap: bool = False,
        driver_peak: bool = False,
        nvtx: bool = False,
        verbose: bool = True,
        engine: str = "auto",
    ) -> None:
        """Check the options. Nothing is measured or stored until training begins.

        Args:
            trace: The steps that get an operator trace: "auto", "all", "none", or step numbers.
            dirpath: The run's folder or URL; by default `memory/` beside the framework's logs, or else
                `memory_logs/version_N`. If another run is there, `results.path` is a numbered sibling.
            devices: The devices to watch; by default those in use. `[]` keeps only the process's figures.
            reset_peaks: Reset the peak counters at each step, which makes every peak exact. False leaves
                `torch.cuda.max_memory_allocated()` and `ru_maxrss` alone; the peaks of RSS and of active
                bytes are then lower bounds, and on torch's profiler all of an accelerator's are.
            python_heap: Add tracemalloc's figures to each epoch. This slows Python down.
            driver_peak: Sample the GPU driver's figure for this process, and keep its peak per epoch.
            nvtx: Mark steps, phases and regions for Nsight Systems.
            verbose: Print the summary at the end, on rank 0.
            engine: "native" for our own recorder, "profiler" for torch's, or "auto" for the first that works.
                `MEMCALLBACKS_ENGINE` says what "auto" means.

        Raises:
            ValueError: If an argument is not valid, or "native" cannot run. Nothing raises in training.
        """
        if misplaced:
            raise UsageError(self._positional_error)
        self._tracker = Tracker(Options(**options_in(locals())))
        engines.require(engine)

    @property
    def results(self) -> Run:
        """The run so far. After unpickling, it is the run until then, if its folder is still there."""
        return self._tracker.results

    def __getstate__(self) -> dict[str, Any]:
        return {
            "options": vars(self._tracker.options),
            "run": self._tracker.directory.state(),
            "child_path": self._tracker.directory.child_path.state(),
            "attributes": {key: value for key, value in vars(self).items() if key not in self._not_pickled},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = legacy.adapter_state(state) if "_tracker" in state else state
        vars(self).update(state["attributes"], _tracker=Tracker(Options(**state["options"])))
        self._continue_run(state)

    def _continue_run(self, state: dict[str, Any]) -> None:
        """Go on in the same folder, as a callback must that was sent to a spawned process."""
        self._tracker.directory.reopen(state["run"], state.get("child_path"))
