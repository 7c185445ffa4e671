"""Tells when other threads may have made or freed tensors, which torch's profiler does not see.

Those that run the user's code or a pool's tasks count. Libraries' own, such as a progress bar's, do not.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from traceback import walk_stack
from types import CodeType, FunctionType, MethodType
from typing import Any

from memcallbacks.capture.objects import attributes_of
from memcallbacks.capture.patch import intercept
from memcallbacks.events.user_code import user_path

_TASKS = {"run": "concurrent/futures/thread.py", "worker": "multiprocessing/pool.py"}  # function and file


class OtherThreads:
    """Watches the start of threads and tasks, and looks at the stacks of those that are running."""

    def __init__(self) -> None:
        self._has_work = False
        with ExitStack() as stack:
            stack.callback(intercept(threading.Thread, "start", self._start))
            stack.callback(intercept(ThreadPoolExecutor, "submit", self._submit))
            self.close = stack.pop_all().close

    def _start(self, start: Callable[..., Any], thread: threading.Thread) -> Any:
        target = dict(attributes_of(thread)).get("_target")
        target = type(thread).run if target is None else target
        target = target.__func__ if type(target) is MethodType else target
        self._has_work |= type(target) is not FunctionType or _counts(target.__code__)
        return start(thread)

    def _submit(self, submit: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_work |= getattr(pool, "_thread_name_prefix", "") != "asyncio"  # which looks up hosts
        return submit(pool, *args, **kwargs)

    def have_worked(self) -> bool:
        """Whether they may have since the last call."""
        others = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
        is_working = any(_counts(frame.f_code) for top in others for frame, _ in walk_stack(top))
        had_work, self._has_work = self._has_work, is_working
        return had_work or is_working


def _counts(code: CodeType) -> bool:
    is_task = code.co_name in _TASKS and code.co_filename.replace("\\", "/").endswith(_TASKS[code.co_name])
    return is_task or user_path(code.co_filename) is not None
