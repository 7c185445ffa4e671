"""The tensors that only reference cycles keep alive, found without collecting them."""

import gc
import sys
from collections import Counter
from itertools import chain
from types import FrameType, FunctionType
from typing import Any

import torch

from memcallbacks.capture.objects import is_built_in, name_of
from memcallbacks.capture.tensors.scan import listed_objects
from memcallbacks.watchers.heap.objects import container_type, referent_reader

CYCLE = "in a reference cycle"  # the scope of garbage

_NEWEST_OBJECTS = 20_000  # what the last steps left is among them
_MOST_REFERENCES = 1000


def tensors_among(dead: list[Any]) -> list[tuple[str, torch.Tensor]]:
    """The tensors that garbage refers to, each with the name of what holds it."""
    holder_of: dict[int, Any] = {}
    tensors: dict[int, torch.Tensor] = {}
    for holder in dead:
        for held in gc.get_referents(holder)[:_MOST_REFERENCES]:
            holder_of.setdefault(id(held), holder)
            if issubclass(type(held), torch.Tensor):
                tensors[id(held)] = held
    return [(_name(tensor, holder_of), tensor) for tensor in tensors.values()]


def garbage(most: int = _NEWEST_OBJECTS) -> list[Any]:
    """The newest objects that no reference from outside them leads to, as the collector reckons it."""
    objects: list[Any] = listed_objects(0)[-most:].tolist()
    try:
        for generation in (1, 2):
            if len(objects) < most:
                objects += listed_objects(generation)[::-1][: most - len(objects)].tolist()
        objects += _tuples_below(objects)
        objects.append([])  # nothing else refers to this one, so its count is what looking costs
        counts = dict(zip(map(id, objects), map(sys.getrefcount, objects), strict=True))
        ours = counts[id(objects[-1])]
        held = {id(each): list(map(id, gc.get_referents(each)[:_MOST_REFERENCES])) for each in objects}
        held[id(objects)] = []  # a collection that came in between has listed it
        inside = Counter(chain.from_iterable(held.values()))
        alive = [key for key, count in counts.items() if count - ours > inside[key]]
        while alive:
            alive += held.pop(alive.pop(), ())
        return [each for each in objects if id(each) in held]
    finally:
        objects.clear()  # or it could be in a cycle itself, and keep all of them alive


def _tuples_below(objects: list[Any]) -> list[Any]:
    """The tuples that these refer to, which are whole and so safe to hold."""
    tuples: dict[int, Any] = {}
    while objects:
        held = chain.from_iterable(gc.get_referents(each)[:_MOST_REFERENCES] for each in objects)
        new = {id(each): each for each in held if type(each) is tuple and id(each) not in tuples}
        objects = list(filter(gc.is_tracked, new.values()))
        tuples |= new
    return list(filter(gc.is_tracked, tuples.values()))


def _name(tensor: torch.Tensor, holder_of: dict[int, Any]) -> str:
    """`Node.output`, from the nearest holder that is more than a plain container."""
    path = [tensor]
    while len(path) < 6 and (holder := holder_of.get(id(path[-1]))) is not None:
        kind = type(holder)
        if kind is FrameType or kind is FunctionType:
            return f"a variable of {(holder.f_code if kind is FrameType else holder.__code__).co_name}()"
        if not container_type(kind) and not is_built_in(kind) and (read := referent_reader(kind)):
            names = [name for name, value in read(holder) if type(name) is str and id(value) in map(id, path)]
            return ".".join([name_of(kind), *names[:1]])
        path.append(holder)
    return f"a {name_of(type(path[min(1, len(path) - 1)]))}"
