"""What classes and objects store, read without running any code of theirs.

Even `isinstance`, `vars`, `==` and a set of classes can run a class's or its metaclass's own methods.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, TypeVar
from weakref import finalize

T = TypeVar("T")
Attributes = list[tuple[Any, Any]]

bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__  # the class itself comes first
namespace_of: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__
name_of: Callable[[type], str] = vars(type)["__name__"].__get__
_flags_of: Callable[[type], int] = vars(type)["__flags__"].__get__
_HEAP_TYPE = 1 << 9


def cached_by_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    """A cache that keeps no class alive. One that was made in a function may hold a whole model."""
    known: dict[int, T] = {}

    def cached(kind: type) -> T:
        if id(kind) not in known:
            known[id(kind)] = function(kind)
            finalize(kind, known.pop, id(kind), None)
        return known[id(kind)]

    return cached


def is_a(value: Any, kind: Any) -> bool:
    """`isinstance`, for classes that are not abstract."""
    return issubclass(type(value), kind)


def is_built_in(kind: type) -> bool:
    return not _flags_of(kind) & _HEAP_TYPE


def module_of(kind: type) -> str:
    """The module that defines a class. It is empty for one that is written in C."""
    name = namespace_of(kind).get("__module__")
    return name if type(name) is str else ""


def has_base(kind: type, *names: str) -> bool:
    """Whether a class is or derives from one of these, each named with its module or without."""
    bases = ((module_of(base), name_of(base)) for base in bases_of(kind))
    return any(name in names or f"{module}.{name}" in names for module, name in bases)


def attribute_reader(kind: type) -> Callable[[Any], Attributes] | None:
    """A function from an instance to what its dict and its slots hold. None if it has neither."""
    classes = list(map(namespace_of, bases_of(kind)))
    dicts = (each.get("__dict__") for each in classes)
    namespace = next((d for d in dicts if is_a(d, GetSetDescriptorType | MemberDescriptorType)), None)
    members = (pair for each in classes if "__slots__" in each for pair in each.items())
    slots = [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType]

    def read(instance: Any) -> Attributes:
        pairs = [] if namespace is None else list(dict.items(namespace.__get__(instance)))
        for name, slot in slots:
            with suppress(AttributeError):
                pairs.append((name, slot.__get__(instance)))
        return pairs

    return read if namespace is not None or slots else None


def attributes_of(instance: Any) -> Attributes:
    read = attribute_reader(type(instance))
    return read(instance) if read else []
