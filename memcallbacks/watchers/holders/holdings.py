"""The storages whose holders are known, each for as long as it lasts."""

import weakref
from collections import Counter
from collections.abc import Collection
from typing import Any

from memcallbacks.watchers.heap.holders import Holder
from memcallbacks.watchers.heap.search import Place
from memcallbacks.watchers.holders.rows import Held

_MOST_ROWS = 4096  # each is one more row in every trace


class Holdings:
    """What searches have found. `held` is replaced and never changed, so that a step can keep its own."""

    def __init__(self) -> None:
        self.held: dict[Place, Held] = {}
        self.holders: list[Holder] = []
        self._sizes: Counter[Holder] = Counter()
        self._references: dict[Place, Any] = {}
        self._freed: list[Any] = []  # the references, which any thread may add to
        self._changed: set[Holder] = set()
        self._let_go: set[str] = set()

    def replace(self, holders: list[Holder], least: float, roots: Collection[str] | None = None) -> None:
        """Take these holders in the place of those below the `roots`, or of all. Small ones get no rows."""
        before = self.held
        stay = [each for each in self.holders if roots is not None and each.root not in roots]
        self._sizes = Counter({each: self._sizes[each] for each in stay})
        self.held = {place: held for place, held in self.held.items() if held.holder in self._sizes}
        self._references = {place: self._references[place] for place in self.held}
        self._sizes.update({each: each.size for each in holders})
        self.holders, self._changed = list(self._sizes), set()
        found = [(each, holder) for holder in holders if holder.size >= least for each in holder.storages]
        for each, holder in sorted(found, key=lambda pair: -pair[0].info.size)[: _MOST_ROWS - len(self.held)]:
            if (storage := each.storage()) is not None:
                place = each.info.device, each.info.address
                self.held[place] = Held(each.info, holder)
                self._references[place] = weakref.KeyedRef(storage, self._freed.append, place)
                holder.unlisted -= each.info.size
        for place, (_, holder) in before.items():
            if place not in self.held or self.held[place].holder.name != holder.name:
                self._let_go.add(holder.name)

    def drop_freed(self) -> set[str]:
        """Forget the storages that have gone, and name the holders that have let go of any."""
        if not self._freed and not self._let_go:
            return set()
        self.held, holders = dict(self.held), set()
        while self._freed:
            place = (reference := self._freed.pop()).key
            if self._references.get(place) is reference:
                del self._references[place]
                info, holder = self.held.pop(place)
                self._sizes[holder] -= info.size + holder.unlisted  # a sample says nothing of it any more
                holder.unlisted = 0
                holders.add(holder)
        self._changed |= holders
        names, self._let_go = self._let_go, set()
        return names | {holder.name for holder in holders}

    def sizes(self) -> Counter[str]:
        """What is still there, by device."""
        sizes: Counter[str] = Counter()
        for holder, size in self._sizes.items():
            sizes[holder.device] += size
        return sizes

    def changed_roots(self) -> set[str]:
        """The variables that have let go of something, and may hold something else by now."""
        return {holder.root for holder in self._changed}

    def places_outside(self, roots: Collection[str]) -> set[Place]:
        return {place for place, held in self.held.items() if held.holder.root not in roots}
