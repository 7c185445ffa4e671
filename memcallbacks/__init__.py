"""Where the memory of your PyTorch training goes.

Names load on first use, so that reading a stored run needs neither torch nor a framework.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from memcallbacks.legacy import OldModules
from memcallbacks.version import __version__ as __version__

if TYPE_CHECKING:
    from memcallbacks.errors import BudgetError as BudgetError
    from memcallbacks.errors import MemcallbacksError as MemcallbacksError
    from memcallbacks.errors import MemcallbacksWarning as MemcallbacksWarning
    from memcallbacks.errors import PlanError as PlanError
    from memcallbacks.errors import RecomputeError as RecomputeError
    from memcallbacks.lightning import MemoryBudget as MemoryBudget
    from memcallbacks.lightning import MemoryTrackerCallback as MemoryTrackerCallback
    from memcallbacks.loop import MemoryTracker as MemoryTracker
    from memcallbacks.loop import live_tensors as live_tensors
    from memcallbacks.loop import region as region
    from memcallbacks.pickling import restore as restore
    from memcallbacks.planning.batch_size import max_batch_size as max_batch_size
    from memcallbacks.planning.checkpoints import plan_checkpoints as plan_checkpoints
    from memcallbacks.planning.plan import Plan as Plan
    from memcallbacks.planning.plan import load_plan as load_plan
    from memcallbacks.planning.split import plan_split as plan_split
    from memcallbacks.run import Run as Run
    from memcallbacks.run import compare as compare
    from memcallbacks.run import load as load

sys.meta_path.append(OldModules())

_NAMES = {
    "errors": ("BudgetError", "MemcallbacksError", "MemcallbacksWarning", "PlanError", "RecomputeError"),
    "lightning": ("MemoryBudget", "MemoryTrackerCallback"),
    "loop": ("MemoryTracker", "live_tensors", "region"),
    "pickling": ("restore",),
    "planning.batch_size": ("max_batch_size",),
    "planning.checkpoints": ("plan_checkpoints",),
    "planning.plan": ("Plan", "load_plan"),
    "planning.split": ("plan_split",),
    "run": ("Run", "compare", "load"),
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
