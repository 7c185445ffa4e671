"""Where the memory of your PyTorch training goes.

Names load on first use, so that reading a stored run needs neither torch nor a framework.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from memcallbacks.legacy import OldModules

if TYPE_CHECKING:
    from memcallbacks.analysis.sizing import max_batch_size as max_batch_size
    from memcallbacks.analysis.splitting import plan_split as plan_split
    from memcallbacks.errors import MemcallbacksError as MemcallbacksError
    from memcallbacks.errors import MemcallbacksWarning as MemcallbacksWarning
    from memcallbacks.lightning import MemoryTrackerCallback as MemoryTrackerCallback
    from memcallbacks.loop import MemoryTracker as MemoryTracker
    from memcallbacks.loop import live_tensors as live_tensors
    from memcallbacks.loop import region as region
    from memcallbacks.pickling import restore as restore
    from memcallbacks.planner import Plan as Plan
    from memcallbacks.planner import load_plan as load_plan
    from memcallbacks.planner import plan_checkpoints as plan_checkpoints
    from memcallbacks.run import Run as Run
    from memcallbacks.run import compare as compare
    from memcallbacks.run import load as load
    from memcallbacks.solvers.errors import BudgetError as BudgetError
    from memcallbacks.solvers.errors import PlanError as PlanError
    from memcallbacks.solvers.errors import RecomputeError as RecomputeError

__version__ = "0.2.0"

sys.meta_path.append(OldModules())

_NAMES = {
    "analysis.sizing": ("max_batch_size",),
    "analysis.splitting": ("plan_split",),
    "errors": ("MemcallbacksError", "MemcallbacksWarning"),
    "lightning": ("MemoryTrackerCallback",),
    "loop": ("MemoryTracker", "live_tensors", "region"),
    "pickling": ("restore",),
    "planner": ("Plan", "load_plan", "plan_checkpoints"),
    "run": ("Run", "compare", "load"),
    "solvers.errors": ("BudgetError", "PlanError", "RecomputeError"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memcallbacks' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"memcallbacks.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
