"""The callback for Hugging Face's `Trainer`. Importing it wraps some of that class's methods."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError(
        "memcallbacks.transformers needs transformers: `pip install 'transformers[torch]'`. For Lightning "
        "use memcallbacks.MemoryTrackerCallback, and for a loop of your own memcallbacks.MemoryTracker."
    )

from memcallbacks.transformers import hooks
from memcallbacks.transformers.callback import MemoryTrackerCallback

__all__ = ["MemoryTrackerCallback"]

# Pickles name this class, and must outlive any move of the private modules.
MemoryTrackerCallback.__module__ = __name__

hooks.install()
