"""One process of a job. It finds the training in it, stops that after enough steps, and prints the summary.

It begins before the script does, so it imports torch and the tracker only once the script has torch.
"""

import atexit
import json
import multiprocessing
import os
import shutil
import sys
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from memcallbacks.errors import BudgetError, warn
from memcallbacks.launch.exits import EnoughSteps, close_progress_bars, follow_exits
from memcallbacks.launch.job import JOB, Job
from memcallbacks.launch.trainers import follow_trainers

if TYPE_CHECKING:
    from memcallbacks.capture.readings import Sample
    from memcallbacks.capture.set_up import SetUp
    from memcallbacks.launch.plain_loop import PlainLoop
    from memcallbacks.simulation.trial import Trial
    from memcallbacks.store.directory import RunDirectory
    from memcallbacks.tracking.adapter import Adapter
    from memcallbacks.tracking.tracker import Tracker

_MAIN = "MEMCALLBACKS_JOB_MAIN"  # the pid of the first process, and the job's folder


def join_job() -> None:
    process = Process(Job(*json.loads(os.environ[JOB])))
    register_post_import_hook(process.meet_torch, "torch")
    register_post_import_hook(process.meet_tracker, "memcallbacks.tracking.tracker")
    follow_trainers(process.callback)
    follow_exits(process.end, process.child_ended)
    atexit.register(process.exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=process.begin)


class Process:
    """The supervisor of every tracker in this process, the script's own too."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._trial: Trial | None = None
        self._loop: PlainLoop | None = None
        self.begin()
        if job.is_simulated:
            from memcallbacks.simulation import trial

            self._trial = trial.Trial(job.scratch)

    def begin(self) -> None:
        """Start anew, as a forked child must."""
        identity = f"{os.getpid()} {self._job.scratch}"
        if not os.environ.get(_MAIN, "").endswith(self._job.scratch):
            os.environ[_MAIN] = identity
        self._is_main = os.environ[_MAIN] == identity
        self._set_up: SetUp | None = None
        self._last: Tracker | None = None
        self._callbacks: dict[type, Adapter] = {}
        self._has_tracked = self._has_stopped = False
        vars(self).pop("_directory", None)
        if self._loop:
            self._loop.begin()

    # What the script imports

    def meet_torch(self, torch: ModuleType) -> None:
        try:
            from memcallbacks.launch.plain_loop import PlainLoop

            self._loop = PlainLoop(self._loop_tracker, self._job.root)
            if self._is_main:
                import memcallbacks.tracking.tracker  # noqa: F401  Python cannot import all of it as it exits
                from memcallbacks.capture.set_up import SetUp

                # The import has ended but for this hook. The recorder's self-test would wait for it.
                torch.__spec__._initializing = False  # type: ignore[union-attr]
                self._set_up = SetUp()
        except Exception as error:
            warn(f"only trainers can be tracked, after a fault of its own ({error!r}). The script goes on.")

    def meet_tracker(self, module: ModuleType) -> None:
        module.Tracker.supervisor = self
        atexit.unregister(self.exit)
        atexit.register(self.exit)  # ahead of the tracker's own handler, which knows of no error

    # The trackers that we add. All of them write one run.

    @cached_property
    def _directory(self) -> "RunDirectory":
        from memcallbacks.store.directory import RunDirectory

        return RunDirectory(self._job.dirpath)

    def _loop_tracker(self) -> "Tracker":
        from memcallbacks.options import Options
        from memcallbacks.tracking.tracker import Tracker

        tracker = Tracker(Options(verbose=False))
        tracker.directory = self._directory
        return tracker

    def callback(self, kind: "type[Adapter]") -> "Adapter | None":
        """The callback for a trainer that is about to run. None if another tracker covers it."""
        if self._loop:
            self._loop.close()
        if kind not in self._callbacks:
            self._callbacks[kind] = new = kind(verbose=False)
            new._is_added, new._tracker.directory = True, self._directory
        return None if self._callbacks[kind]._tracker.running else self._callbacks[kind]

    # The supervisor's part

    def fit_begins(self, tracker: "Tracker", wanted: str | None, root: str) -> tuple[str | None, str]:
        if self._loop and tracker is not self._loop.tracker:
            self._loop.close()
        self._last, self._has_tracked = tracker, True
        if not self._is_main:
            self._job.post("tracked", str(os.getpid()))
        if self._trial:
            self._trial.fit_begins()
            tracker.is_silent = True
        if self._job.dirpath or self._trial:  # the script's folders are for its real runs
            tracker.directory.dirpath = self._job.dirpath
            return self._job.dirpath, self._job.root
        return wanted, root

    def end_set_up(self) -> "Sample":
        set_up, self._set_up = self._set_up, None
        return set_up.end() if set_up else {}

    def step_begins(self, tracker: "Tracker") -> None:
        if self._job.steps:
            has_enough = tracker.training_steps >= self._job.steps
        else:
            has_enough = bool(self._trial and self._trial.has_enough(tracker.training_steps))
        if has_enough:
            self._stop()

    def fit_ends(self, tracker: "Tracker", status: str) -> dict[str, str]:
        if not self._trial:
            return {}
        self._job.post("runs", str(tracker.directory.folder))
        return self._trial.messages(was_stopped=self._has_stopped, has_failed=status == "failed")

    # The end

    def _stop(self) -> None:
        self._has_stopped = True
        for tracker in self._last.running[::-1] if self._last else ():
            tracker.stop()
        if multiprocessing.parent_process():
            self._job.post("stopped", str(os.getpid()))
        raise EnoughSteps

    def child_ended(self, pid: int) -> None:
        """A parent must not go on as if its workers had trained to the end, nor wait for their results."""
        if not self._has_stopped and str(pid) in self._job.posted("stopped"):
            self._stop()

    def end(self, error: BaseException | None) -> None:
        """The script has ended, perhaps by an error."""
        if self._trial and isinstance(error, BudgetError):
            self._job.post("refusals", str(error))
        try:
            if self._loop:
                self._loop.end(error, needs_run=self._needs_run(error))
            tracker, self._last = self._last, None
            if tracker:
                tracker.stop(error, summarize=False)
                self._report(tracker)
        except Exception as fault:
            warn(f"the run could not be reported ({fault!r}).")

    def _needs_run(self, error: BaseException | None) -> bool:
        """Whether a script in which no step was found has something to show all the same."""
        if self._has_tracked or "memcallbacks.tracking.tracker" not in sys.modules:
            return False
        from memcallbacks.watchers.oom.exception import find_oom

        if error:
            return find_oom(error) is not None
        return bool(self._set_up and not self._job.posted("tracked") and self._set_up.has_seen_tensors())

    def _report(self, tracker: "Tracker") -> None:
        run = tracker.results
        if tracker.rank == 0 and not tracker.is_silent and not tracker.options.verbose:
            print(f"Stored in {run.path}" if run.oom else run.summary(), flush=True)

    def exit(self) -> None:
        close_progress_bars()
        if (error := getattr(sys, "last_value", None)) is None:
            self.end(None)
        else:  # the watchers know a failed step by the exception that is being handled
            traceback = error.__traceback__
            try:
                raise error
            except BaseException:
                self.end(error.with_traceback(traceback))
        self.end_set_up()
        distributed: Any = sys.modules.get("torch.distributed")
        if self._has_stopped and distributed and distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()  # the script did not get that far, and gloo may abort
        if self._trial:
            self._trial.end()
        elif self._is_main:
            if not (self._has_tracked or self._job.posted("tracked") or hasattr(sys, "last_value")):
                warn("nothing was tracked, as no step and no tensor of the script's was seen.")
            shutil.rmtree(self._job.scratch, ignore_errors=True)
