"""Where the memory of your PyTorch training goes.

Names load on first use, so that reading a stored run needs neither torch nor a framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memcallbacks.errors import MemcallbacksError as MemcallbacksError
    from memcallbacks.errors import MemcallbacksWarning as MemcallbacksWarning
    from memcallbacks.lightning import MemoryTrackerCallback as MemoryTrackerCallback
    from memcallbacks.loop import MemoryTracker as MemoryTracker
    from memcallbacks.loop import live_tensors as live_tensors
    from memcallbacks.loop import region as region
    from memcallbacks.run import Run as Run
    from memcallbacks.run import load as load

__version__ = "0.1.0"

_HOMES = {
    "MemcallbacksError": "errors",
    "MemcallbacksWarning": "errors",
    "MemoryTracker": "loop",
    "MemoryTrackerCallback": "lightning",
    "Run": "run",
    "live_tensors": "loop",
    "load": "run",
    "region": "loop",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memcallbacks' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"memcallbacks.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
