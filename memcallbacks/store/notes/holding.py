"""The note on a variable that holds memory which is no part of the model or the step."""

from dataclasses import dataclass
from typing import Literal

from memcallbacks.store.notes.base import Note

Content = Literal["tensors", "data", "model", "optimizer", "graph", "cache", "garbage", "traceback", "output"]
LRU_CACHE = "an lru_cache"  # the scope of a cached function


@dataclass(frozen=True, kw_only=True)
class Holding(Note):
    """What one variable held of the category `other` at one time.

    That `moment` is the "peak" of a traced step, or the out-of-memory "error" whose `next_step` is `step`.
    A "release" has no size: by the end of that step, some of what earlier traces list under it was gone.
    """

    kind = "holding"
    holder: str = ""
    scope: str = ""
    content: Content = "tensors"
    moment: Literal["peak", "error", "release"] = "peak"
    fit: int | None = None
    step: int | None = None
    device: str | None = None
    size_bytes: int = 0
    is_estimate: bool = False  # from a sample of a large container
    is_used: bool | None = None  # whether an op of a traced step has read it
    models: int = 0
    bytes_per_fit: int | None = None  # its gain since the last fit, if it gains that much in each
    models_per_fit: int | None = None
