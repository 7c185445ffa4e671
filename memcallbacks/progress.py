"""Progress bars for long work. They show only inside `shown()`, and only to someone who is watching."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")
_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def shown(wanted: bool = True) -> Iterator[None]:
    console = Console(stderr=True)
    token = _console.set(console if wanted and (console.is_terminal or console.is_jupyter) else None)
    try:
        yield
    finally:
        _console.reset(token)


def track(items: Sequence[T], description: str) -> Iterable[T]:
    console = _console.get()
    return rich.progress.track(items, description, console=console, transient=True) if console else items
