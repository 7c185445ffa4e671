"""Stands between the user's code and a library's function, for as long as a fit needs it."""

from collections.abc import Callable
from functools import partial, wraps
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


class Override:
    """Stands in for one method of one object. `around` gets the call to make, and then its arguments."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self.__wrapped__, self._was_overridden = getattr(owner, name), name in vars(owner)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(partial(self.__wrapped__, *args, **kwargs), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """An export in the middle of a fit gets the plain method."""
        return getattr, (self._owner, self._name)

    def remove(self) -> None:
        if self._was_overridden:
            setattr(self._owner, self._name, self.__wrapped__)
        else:
            vars(self._owner).pop(self._name, None)

    def __enter__(self) -> None:
        """It is in place from its making, until the end of the block."""

    def __exit__(self, *_: object) -> None:
        self.remove()
