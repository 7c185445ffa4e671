"""Which of Python's objects have grown in number by enough to account for the memory.

The collector lists no numbers, strings or arrays, nor tuples and dicts of only those. They show as the last
items of a container that has grown. To list them all would write to the pages that forked workers share.
"""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from memcallbacks.capture.objects import attributes_of, is_a, is_built_in, name_of
from memcallbacks.capture.tensors.scan import listed_objects
from memcallbacks.store.notes.host import ACCOUNTS
from memcallbacks.watchers.host.weights import Scale

_CONTAINERS = [id(kind) for kind in (list, dict, set, deque, defaultdict, OrderedDict)]
_SAMPLES, _MOST_WORK = 8, 120_000  # objects
_CANDIDATES = 200


class Gain(NamedTuple):
    """More objects of one type, as the fields of a `HostSample`."""

    object_type: str
    objects: int
    object_bytes: int
    object_holder: str | None = None
    object_limit: int | None = None


class _Counts(NamedTuple):
    """A number for each of some addresses."""

    addresses: np.ndarray
    numbers: np.ndarray

    def gains_over(self, before: "_Counts", *, with_new: bool) -> list[tuple[int, int]]:
        """The positions whose numbers have risen most, and by how much."""
        _, here, there = np.intersect1d(self.addresses, before.addresses, True, True)
        gains = self.numbers * with_new
        gains[here] = self.numbers[here] - before.numbers[there]
        return [(int(at), int(gains[at])) for at in np.argsort(-gains)[:_CANDIDATES] if gains[at] > 0]


class ObjectCounts:
    """Counts the instances of each type and the items of each container, and keeps only the numbers."""

    def __init__(self) -> None:
        self._last: tuple[_Counts, _Counts] | None = None

    def count(self, growth: int, *, with_tensors: bool) -> Gain | None:
        """The gain since the last count that accounts for `growth` bytes, if any. It scans the whole heap."""
        objects = listed_objects()
        kinds = _addresses(np.fromiter(map(type, objects), object, len(objects)))
        containers = objects[np.isin(kinds, _CONTAINERS)]
        lengths = np.fromiter(map(len, containers), np.intp, len(containers))
        containers, lengths = containers[lengths > 1], lengths[lengths > 1]
        types = _Counts(*np.unique(kinds, return_counts=True))
        items = _Counts(_addresses(containers), lengths)
        before, self._last = self._last, (types, items)
        if before is None:
            return None

        scale = Scale(with_tensors=with_tensors)

        def gain_of(samples: list[Any], gained: int) -> Gain | None:
            alike = [each for each in samples if type(each) is type(samples[0])]
            if len(alike) < 2 or scale.work >= _MOST_WORK:
                return None
            gained = max(gained * len(alike) // len(samples), 1)
            size = gained * scale.mean_bytes(alike)
            # Objects that weigh far more than was allocated lead to something that was there already.
            return Gain(name_of(type(alike[0])), gained, size) if ACCOUNTS <= size / growth <= 3 else None

        for at, gained in items.gains_over(before[1], with_new=False):
            if gain := gain_of(_last_items(container := containers[at], gained), gained):
                limit = container.maxlen if type(container) is deque else None
                return gain._replace(object_holder=next(_names_of(container), ""), object_limit=limit)
        scale.work = 0
        # The parts of an object lead back to it and weigh as much, so the rarest type is asked first.
        for at, gained in reversed(types.gains_over(before[0], with_new=True)):
            places = np.flatnonzero(kinds == types.addresses[at])
            samples = list(objects[places[-min(gained + 1, _SAMPLES) :]])
            # A few of all dicts say nothing of the new ones.
            if not is_built_in(type(samples[0])) and (gain := gain_of(samples, gained)):
                return gain
        return None


def _addresses(objects: np.ndarray) -> np.ndarray:
    """As `id` of each, without making an object for each."""
    return np.frombuffer(objects.tobytes(), np.intp)


def _last_items(container: Any, gained: int) -> list[Any]:
    items = dict.values(container) if is_a(container, dict) else container
    return list(islice(items if type(items) is set else reversed(items), min(gained + 1, _SAMPLES)))


def _names_of(container: Any) -> Iterator[str]:
    """The globals and attributes that are this container. Each `get_referrers` scans the heap."""
    for owner in gc.get_referrers(container):
        pairs = list(dict.items(owner)) if type(owner) is dict else attributes_of(owner)
        for name in (name for name, value in pairs if value is container and type(name) is str):
            for each in gc.get_referrers(owner) if type(owner) is dict else [owner]:
                if is_a(each, ModuleType) and type(owner) is dict:
                    yield f"{owner.get('__name__')}.{name}"
                elif not is_a(each, type) and any(value is container for _, value in attributes_of(each)):
                    yield f"{name_of(type(each))}.{name}"
            yield name
