"""The note on a stage that builds a graph for no backward pass."""

from dataclasses import dataclass

from memcallbacks.options import Stage
from memcallbacks.store.notes.base import Note


@dataclass(frozen=True, kw_only=True)
class NeedlessGraph(Note):
    """A stage other than training ran with gradients on."""

    kind = "needless_graph"
    fit: int | None = None
    stage: Stage | None = None
