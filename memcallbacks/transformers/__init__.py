"""The callbacks for Hugging Face's `Trainer`. Importing it wraps some of that class's methods."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError(
        "memcallbacks.transformers needs transformers: `pip install 'transformers[torch]'`. For Lightning "
        "use memcallbacks.MemoryTrackerCallback, and for a loop of your own memcallbacks.MemoryTracker."
    )

from memcallbacks.transformers import hooks
from memcallbacks.transformers.budget import MemoryBudget
from memcallbacks.transformers.callback import MemoryTrackerCallback

__all__ = ["MemoryBudget", "MemoryTrackerCallback"]

# Pickles name these classes, and must outlive any move of the private modules.
MemoryBudget.__module__ = MemoryTrackerCallback.__module__ = __name__

hooks.install()
