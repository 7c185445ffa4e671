"""Where a search for holders begins: with the user's variables, and then wherever memory is still missing."""

import gc
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from traceback import walk_tb
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn

from memcallbacks.capture.objects import is_a, module_of, name_of, namespace_of
from memcallbacks.capture.tensors.wrappers import roots_among
from memcallbacks.watchers import variables
from memcallbacks.watchers.heap import objects
from memcallbacks.watchers.heap.cycles import CYCLE, garbage, tensors_among
from memcallbacks.watchers.heap.search import Path, Search

Roots = Iterator[tuple[Path, Any]]
Modules = Iterable[tuple[str, nn.Module]]

_BUDGET = 60_000  # for each set of roots, in visits of a few microseconds
_PROFILED_BUDGET = 1_000  # a profiler may record each call, and a whole search makes millions
_LIBRARY_BUDGET = 200_000  # torch, Lightning and transformers together take 150,000
_NEWEST_OBJECTS = 150_000  # an earlier fit's garbage is among them
_NOTEBOOKS_OWN = re.compile(r"_+|_\d+|_oh|Out|exit|quit|get_ipython")
_CACHES = (dict, list, set, objects.CACHED_FUNCTION, torch.Tensor)
_STANDARD_HOLDERS = ("collections", "functools", "queue", "weakref")


def search_all(
    search: Search,
    modules: Modules,
    is_enough: Callable[[], bool],
    error: BaseException | None = None,
    *,
    is_profiled: bool = False,
) -> bool:
    """Follow ever costlier roots until enough is found, and tell whether that took the costly ones.

    The frames that `error` has left count too.
    """
    frames = _frames(error)
    collecting = gc.isenabled()
    gc.disable()  # the garbage is to be found, and not collected
    try:
        interpreters = _of_interpreter(frames, error)
        for roots in (_of_user(modules, frames), interpreters, _of_running_libraries(frames)):
            search.follow(roots, _PROFILED_BUDGET if is_profiled else _BUDGET)
        if is_profiled or is_enough():
            return False
        if search.has_missed():
            _search_garbage(search)
            if not is_enough():
                _search_libraries(search)
        return True
    finally:
        if collecting:
            gc.enable()


def search_again(search: Search, modules: Modules, wanted: set[str]) -> None:
    """Follow only the variables whose `root` is `wanted`."""
    frames = _frames(None)
    for roots in (_of_user(modules, frames), _of_running_libraries(frames)):
        search.follow((pair for pair in roots if pair[0].root in wanted), _BUDGET)


def _frames(error: BaseException | None) -> list[FrameType]:
    left = [frame for frame, _ in walk_tb(error.__traceback__ if error is not None else None)]
    return list(dict.fromkeys(variables.foreign([*reversed(left), *variables.running_frames()])))


def _of(scopes: Iterable[variables.Scope]) -> Roots:
    for scope, names in scopes:
        for name, value in objects.variables_among(names.items()):
            if not ("_oh" in names and _NOTEBOOKS_OWN.fullmatch(name)):
                yield Path(name, scope, root=name), value


def _of_user(modules: Modules, frames: list[FrameType]) -> Roots:
    for name, module in modules:
        yield Path(objects.module_path(name), "", root="self"), module
    yield from _of(variables.user_scopes(frames))


def _of_interpreter(frames: list[FrameType], error: BaseException | None) -> Roots:
    is_earlier = error is None or error is not vars(sys).get("last_value")
    for name in ("last_value", "last_exc", "last_traceback") if is_earlier else ():
        yield Path("sys.last_value", "", "traceback", tail=None), vars(sys).get(name)
    for _, names in variables.user_scopes(frames):
        yield Path("Out", "the notebook's history", "output", tail=None), names.get("_oh")


def _of_running_libraries(frames: list[FrameType]) -> Roots:
    return _of([*variables.library_locals(frames), *variables.cache_scopes()])


def _search_garbage(search: Search) -> None:
    dead = garbage(_NEWEST_OBJECTS)
    search.work += _NEWEST_OBJECTS // 2
    wholes = [*roots_among(dead), *(each for each in dead if is_a(each, torch.optim.Optimizer))]
    within = set(map(id, dead))
    for pairs in ([(name_of(type(each)), each) for each in wholes], tensors_among(dead)):
        roots = ((Path(name, CYCLE, "garbage", tail=None), value) for name, value in pairs)
        search.follow(roots, _BUDGET, within)


def _search_libraries(search: Search) -> None:
    before = set(search.found)
    search.follow(_of_libraries(), _LIBRARY_BUDGET)
    roots = (search.found[place].path.root.partition(":") for place in search.found.keys() - before)
    variables.known_caches.update((module, name) for module, _, name in roots)


def _of_libraries() -> Roots:
    """The globals that may be caches, and such attributes of classes."""
    for module, namespace in variables.library_globals():
        scope = variables.global_scope(module)
        for name, value in objects.variables_among(namespace.copy().items()):
            kind = type(value)
            if issubclass(kind, type):
                for key, each in list(namespace_of(value).items()) if module_of(value) == module else ():
                    if issubclass(type(each), _CACHES) and objects.may_hold(each):
                        yield Path(f"{name}.{key}", scope, "cache", f"{module}:{name}"), each
            elif _may_be_cache(value, kind, module):
                yield Path(name, scope, "cache", f"{module}:{name}"), value


def _may_be_cache(value: Any, kind: type, module: str) -> bool:
    if kind is FunctionType:
        return bool(value.__closure__) and value.__module__ == module
    package = module_of(kind).partition(".")[0]
    is_own = bool(package) and package not in sys.stdlib_module_names
    return issubclass(kind, _CACHES) or is_own or package in _STANDARD_HOLDERS
