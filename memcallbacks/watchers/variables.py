"""The user's variables: the locals of their running functions, and the globals of their modules."""

import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, ModuleType
from typing import Any

from memcallbacks.capture.frames import locals_of
from memcallbacks.events.user_code import is_users, user_path
from memcallbacks.units import short_source

_namespace = vars(ModuleType)["__dict__"].__get__  # `vars()` would wake a lazy module


def user_scopes() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each namespace's title and variables. Globals come first, so that the most lasting name wins."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if user_path(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    modules = (sys.modules.get(name) for name in user_modules(len(sys.modules)))
    namespaces = [*(frame.f_globals for frame in frames), *map(_namespace, filter(_is_module, modules))]
    for namespace in {id(each): each for each in namespaces}.values():
        file = namespace.get("__file__")
        title = f"a global of {short_source(file)}" if type(file) is str else "a global"
        yield title, dict.copy(namespace)
    for frame in reversed(frames):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            yield f"a local of {frame.f_code.co_name}()", locals_of(frame)


def _is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType)


@lru_cache(maxsize=1)
def user_modules(module_count: int) -> tuple[str, ...]:
    """The names of the user's own modules. `module_count` only makes an import renew the answer."""
    modules = [(name, module) for name, module in list(sys.modules.items()) if _is_module(module)]
    files = {name: _namespace(module).get("__file__") for name, module in modules}
    own = (name for name, file in files.items() if type(file) is str and is_users(file) and user_path(file))
    return ("__main__", *own)
