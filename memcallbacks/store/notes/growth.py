"""The note on a variable that grows."""

from dataclasses import dataclass
from typing import Literal

from memcallbacks.options import Stage
from memcallbacks.store.notes.base import Note

Verdict = Literal["leak", "accumulation", "bounded"]
Form = Literal["container", "graph", "tensor", "cycle", "state"]


@dataclass(frozen=True, kw_only=True)
class Growth(Note):
    """What is known so far of a variable that was seen to grow.

    An "accumulation" is let go at times, and what is "bounded" cannot go on growing, or did not. A "graph"
    is one tensor whose graph reaches ever further back, a "tensor" is one that is made ever longer, and a
    "cycle" is garbage. Rates are per step of `stage`, or of any stage if that is None.

    A "state" is no variable, but the size of the parameters, gradients and optimizer state at `first_step`.
    """

    kind = "holder"
    holder: str = ""
    scope: str = ""
    verdict: Verdict = "bounded"
    form: Form = "container"
    fit: int | None = None
    stage: Stage | None = None
    first_step: int | None = None
    first_epoch: int | None = None
    steps_per_gain: float = 1
    epochs_per_gain: float | None = None  # only if it grows by the epoch
    device: str | None = None
    tensors: int = 0
    graphs: int = 0
    tensor_bytes: int = 0
    host_bytes: int = 0
    tensors_per_step: float = 0
    graphs_per_step: float = 0
    tensor_bytes_per_step: float = 0
    host_bytes_per_step: float = 0
    saved_bytes_per_step: float = 0  # tensors that the graphs have saved for backward
    rss_per_step: float = 0
    view_bytes: int | None = None  # of the largest tensor, and of its storage
    storage_bytes: int | None = None
    is_metric: bool = False
    source: str | None = None
    module: str | None = None
    steps_left: int | None = None
    fills: str | None = None  # the device that is full by then
    ranks: int = 1  # that share it

    @property
    def is_leak(self) -> bool:
        return self.verdict == "leak"

    @property
    def total_bytes(self) -> int:
        steps = self.graphs / self.graphs_per_step if self.graphs_per_step else 0
        return self.tensor_bytes + self.host_bytes + round(steps * self.saved_bytes_per_step)
