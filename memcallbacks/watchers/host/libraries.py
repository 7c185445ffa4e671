"""What other libraries have open or switched on that takes host memory. None is imported for this."""

import sys
from typing import Any

import torch

from memcallbacks.capture.profiler.recordings import profiler_is_on
from memcallbacks.store.notes.host import Profiler


def open_figures() -> list[Any]:
    """The managers of the figures that pyplot keeps until they are closed."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return list(getattr(registry, "figs", {}).values())


def running_profiler() -> Profiler | None:
    """The user's, as ours are off between two recordings."""
    if profiler_is_on():
        return "torch"
    if torch.cuda.is_initialized() and torch._C._cuda_isHistoryEnabled():
        return "cuda_history"
    return None
