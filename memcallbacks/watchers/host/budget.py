"""The time that one kind of costly reading may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_FREE_S, _SHARE = 1.0, 0.002


class Budget:
    """A second of this thread's time, and a small share of the fit's."""

    def __init__(self) -> None:
        self._began, self._spent = time.monotonic(), 0.0

    @property
    def is_left(self) -> bool:
        return self._spent < _FREE_S + _SHARE * (time.monotonic() - self._began)

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._spent += time.thread_time() - began
