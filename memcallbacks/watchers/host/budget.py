"""The time that one kind of costly reading may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.002


class Budget:
    """Some seconds of this thread's time, and a small share of the fit's."""

    def __init__(self, free_s: float) -> None:
        self._began, self._spent = time.monotonic(), -free_s

    @property
    def is_left(self) -> bool:
        return self._spent < _SHARE * (time.monotonic() - self._began)

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._spent += time.thread_time() - began
