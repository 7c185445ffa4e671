"""Tells what a variable gains from fit to fit. A sweep may have a new tracker for each."""

from typing import NamedTuple

from memcallbacks.watchers.heap.holders import Holder, pattern_of


class _Size(NamedTuple):
    size: int
    models: int


_NOTHING = _Size(0, 0)
_Key = tuple[str, str, str]


class FitSizes:
    """The holders' sizes in one fit that trains, and in the process's two before it."""

    _last: "list[dict[_Key, _Size]]" = []  # noqa: RUF012

    def __init__(self) -> None:
        self._own: dict[_Key, _Size] = {}
        self._earlier = [{}, {}, *self._last][-2:]
        self._last[:] = [self._earlier[-1], self._own]

    def add(self, holder: Holder) -> None:
        """The first size counts, as later ones may have some of this fit's own."""
        self._own.setdefault(_key(holder), _Size(holder.size, holder.models))

    def gain(self, holder: Holder) -> _Size | None:
        """What it has gained since the last fit, if it gained in the one before too, or began about then."""
        first, second, now = (fit.get(_key(holder), _NOTHING) for fit in (*self._earlier, self._own))
        gain = _Size(now.size - second.size, now.models - second.models)
        if not second.size or gain.size <= 0.01 * now.size or second.size <= first.size:
            return None
        is_steady = first.size or gain.models > 0 or abs(gain.size - second.size) <= 0.1 * second.size
        return gain if is_steady else None


def _key(holder: Holder) -> _Key:
    return pattern_of(holder.name), holder.scope, holder.device
