"""Pickles that hold no path of a private module, so that any later release can load them."""

from pkgutil import resolve_name
from typing import Any, ClassVar

from memcallbacks.errors import FormatError

# Users' files hold these keys, so they never change. The classes may move.
_CLASSES = {
    "plan": "planning.plan:Plan",
    "handle": "planning.recompute.patching:Handle",
    "forward": "planning.recompute.patching:Forward",
    "replica guard": "planning.recompute.patching:ReplicaGuard",
    "module spans": "planning.recompute.module_spans:ModuleRecomputer",
    "op spans": "planning.recompute.op_spans:OpRecomputer",
}


def restore(kind: str) -> Any:
    """An empty object of one kind, for pickle to fill in. Pickled plans and planned models call this."""
    if kind not in _CLASSES:
        raise FormatError(f"This pickle holds a {kind!r}, which is from a later memcallbacks. Upgrade it.")
    cls = resolve_name(f"memcallbacks.{_CLASSES[kind]}")
    return cls.__new__(cls)


restore.__module__ = "memcallbacks"


class Portable:
    """An object that pickles as `restore(_kind)` and its state. That state is a stored format."""

    _kind: ClassVar[str]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._kind,), self.__getstate__()
