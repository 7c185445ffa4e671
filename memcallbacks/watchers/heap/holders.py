"""Sorts the storages that a search has found into holders, each of which has one name and one remedy."""

import re
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from memcallbacks.capture.profiler.recordings import profiler_is_on
from memcallbacks.events.model import TensorInfo
from memcallbacks.store.notes.holding import Content
from memcallbacks.units import MIB
from memcallbacks.watchers.heap.roots import Modules, search_all
from memcallbacks.watchers.heap.search import Found, Place, Search

_SUBSCRIPT = re.compile(r"""(\[(?:'[^']*'|"[^"]*"|[^\]]*)\])""")


@dataclass(eq=False)
class Holder:
    """One variable on one device. `results[*].model` stands for that attribute of several items."""

    name: str
    scope: str
    device: str
    root: str
    content: Content
    models: int
    size: int
    storages: list[Found]  # of a very large container, only a sample
    unlisted: int = field(init=False)  # the bytes that have no rows in a trace

    def __post_init__(self) -> None:
        self.unlisted = self.size


def holders_in(search: Search) -> list[Holder]:
    """The largest first."""
    groups: dict[tuple[str, str, str], list[Found]] = defaultdict(list)
    for each in search.found.values():
        groups[pattern_of(each.path.name), each.path.scope, each.info.device].append(each)
    holders = (_holder(scope, device, found, search) for (_, scope, device), found in groups.items())
    return sorted(holders, key=lambda holder: -holder.size)


def holder_names(storages: list[TensorInfo], modules: Modules = ()) -> dict[Place, str]:
    """Search for the holders of these storages. The `modules` are called `self`."""
    modules = list(modules)
    search = Search(skipped=[module for _, module in modules])
    sizes = {(each.device, each.address): each.size for each in storages}

    def is_enough() -> bool:
        missing = sum(size for place, size in sizes.items() if place not in search.found)
        return missing < max(sum(sizes.values()) // 50, MIB)

    with suppress(MemoryError):  # the host may have just run out
        search_all(search, modules, is_enough, sys.exc_info()[1], is_profiled=profiler_is_on())
    found = ((each.info, holder) for holder in holders_in(search) for each in holder.storages)
    return {(info.device, info.address): holder.name for info, holder in found if info[1:3] in sizes}


@lru_cache(maxsize=256)
def pattern_of(name: str) -> str:
    return _SUBSCRIPT.sub("[*]", name)


def _holder(scope: str, device: str, found: list[Found], search: Search) -> Holder:
    names = {each.path.name for each in found}
    columns = zip(*map(_SUBSCRIPT.split, names), strict=False)
    name = "".join(column[0] if len(set(column)) == 1 else "[*]" for column in columns)
    sizes: Counter[Content] = Counter()
    for each in found:
        sizes[each.path.content] += round(each.info.size * each.weight)
    content = sizes.most_common(1)[0][0]
    models = len({each.path.model for each in found if each.is_parameter and each.path.model})
    if content in ("tensors", "optimizer") and models:
        content = "model"
    elif content == "tensors" and any((each, scope) in search.data for each in names):
        content = "data"
    return Holder(name, scope, device, found[0].path.root, content, models, sizes.total(), found)
