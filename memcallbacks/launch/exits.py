"""The ways in which a script, or a worker of its, ends."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType, TracebackType
from typing import Any

import wrapt

import memcallbacks
from memcallbacks.capture.patch import intercept

_GO_BETWEENS = tuple(os.path.join(*package.__path__, "") for package in (memcallbacks, wrapt))


class EnoughSteps(SystemExit):
    """Ends the script with the status 0. Its `finally` blocks run, and its code after training does not."""


def follow_exits(ended: Callable[[BaseException | None], None], child_ended: Callable[[int], None]) -> None:
    """Tell of the endings that an `atexit` handler would miss, or would take for successes."""

    def around_exit(exit: Callable[..., None], status: object = None) -> None:
        # Hydra and torch's `spawn` print an error themselves, and leave by this call.
        if status and isinstance(error := sys.exc_info()[1], Exception):
            ended(error)
        exit(status)

    def around_worker(run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:
            ended(None if isinstance(error, SystemExit) else error)
            raise
        ended(None)

    def around_bootstrap(bootstrap: Callable[..., int], worker: Any, *args: Any, **kwargs: Any) -> int:
        intercept(worker, "run", around_worker)  # a subclass may have its own
        return bootstrap(worker, *args, **kwargs)

    def around_join(join: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
        join(worker, *args, **kwargs)
        if worker.exitcode == 0:
            child_ended(worker.pid)

    def follow_workers(module: ModuleType) -> None:
        intercept(module.BaseProcess, "_bootstrap", around_bootstrap)
        intercept(module.BaseProcess, "join", around_join)

    intercept(sys, "exit", around_exit)
    intercept(sys, "excepthook", _print_own_traceback)
    wrapt.register_post_import_hook(follow_workers, "multiprocessing.process")


def close_progress_bars() -> None:
    """Those that an early end has left open. Python 3.13 crashes if one closes itself during shutdown."""
    if module := sys.modules.get("tqdm.std"):
        for bar in list(module.tqdm._instances):
            with suppress(Exception):  # as it would be in the bar's own `__del__`
                bar.close()


def _print_own_traceback(hook: Callable[..., None], kind: type, error: BaseException, _: object) -> None:
    seen: set[int] = set()
    each: BaseException | None = error
    while each is not None and id(each) not in seen:
        seen.add(id(each))
        each.__traceback__ = _without_ours(each.__traceback__)
        each = each.__cause__ or each.__context__
    hook(kind, error, error.__traceback__)


def _without_ours(entry: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames in which we only passed a call on."""
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        if not each.tb_frame.f_code.co_filename.startswith(_GO_BETWEENS):
            each.tb_next, entry = entry, each
    return entry
