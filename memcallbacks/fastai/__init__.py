"""Callbacks for whichever fastai is installed, 2 or 1. Importing them gives fastai 2 `callback_fns=`."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if find_spec("fastai") is None:
    raise ImportError(
        "memcallbacks.fastai needs fastai: `pip install fastai`. For Lightning use "
        "memcallbacks.MemoryTrackerCallback, and for a loop of your own memcallbacks.MemoryTracker."
    )

if TYPE_CHECKING or find_spec("fastai.basic_train") is None:
    from memcallbacks.fastai.budget import MemoryBudget
    from memcallbacks.fastai.v2 import MemoryTrackerCallback, PeakMemMetric
else:
    from memcallbacks.fastai.v1 import MemoryBudget, MemoryTrackerCallback, PeakMemMetric

__all__ = ["MemoryBudget", "MemoryTrackerCallback", "PeakMemMetric", "enable_callback_fns"]

# Exported learners name these classes, and must outlive any move of the private modules.
MemoryBudget.__module__ = MemoryTrackerCallback.__module__ = PeakMemMetric.__module__ = __name__


def enable_callback_fns() -> None:
    """Does nothing: `callback_fns=` works as soon as this module is imported."""
