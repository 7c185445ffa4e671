"""Stands between the user's code and one of torch's own functions, for as long as a fit needs it."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

_undone: WeakSet[Callable[..., Any]] = WeakSet()  # they only pass calls on, until they can be taken out


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Calls of `owner.name(...)` become `around(original, ...)`. Returns what undoes that."""
    original, is_on = getattr(owner, name), True

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_on
        is_on = False  # someone may have wrapped it in turn, and then it has to stay
        _undone.add(call)
        while (outermost := getattr(owner, name)) in _undone:
            setattr(owner, name, outermost.__wrapped__)

    setattr(owner, name, call)
    return undo
