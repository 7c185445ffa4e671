"""What other libraries have open or switched on that takes host memory. None is imported for this."""

import sys
from typing import Any

import torch

from memcallbacks.capture.objects import attributes_of
from memcallbacks.capture.profiler.recordings import profiler_is_on
from memcallbacks.store.notes.host import Profiler
from memcallbacks.watchers.host.objects import weight_of

_FIGURE_REACH = 20_000  # objects; a figure with one plot has about 10,000


def open_figures() -> list[Any]:
    """The managers of the figures that pyplot keeps until they are closed."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return list(getattr(registry, "figs", {}).values())


def figure_bytes(managers: list[Any]) -> int:
    """About what each of the last figures holds: its objects, their arrays, and its pixels once it is drawn."""
    renderer = dict(attributes_of(managers[-1].canvas)).get("renderer")
    pixels = getattr(renderer, "width", 0) * getattr(renderer, "height", 0)
    return weight_of(managers[-2:], _FIGURE_REACH) + 4 * int(pixels)


def running_profiler() -> Profiler | None:
    """The user's, as ours are off between two recordings."""
    if profiler_is_on():
        return "torch"
    if torch.cuda.is_initialized() and torch._C._cuda_isHistoryEnabled():
        return "cuda_history"
    return None
