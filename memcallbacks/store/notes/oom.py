"""The note on an out-of-memory error."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from memcallbacks.events.model import Category, Phase
from memcallbacks.options import Stage
from memcallbacks.store.notes.base import Note


@dataclass(frozen=True, kw_only=True, eq=False)
class OomFacts:
    """Where memory ran out, and the levels then. Both the note and the report have these."""

    device: str | None = None
    step: int | None = None
    stage: Stage | None = None
    phase: Phase | None = None
    module: str | None = None
    op: str | None = None
    source: str | None = None
    function: str | None = None
    callback: str | None = None
    requested_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    free_bytes: int | None = None
    capacity_bytes: int | None = None
    rss_bytes: int | None = None
    moved_bytes: int | None = None  # the weights of a model that ran out as it was moved
    error: str = ""
    snapshot: str | None = None


class LiveStorage(TypedDict, total=False):
    """Some columns of `storages`, for one that was alive when memory ran out."""

    size_bytes: int
    category: Category
    tensor: str | None
    tensor_shape: tuple[int, ...] | None
    dtype: str | None
    module: str | None
    op: str | None
    source: str | None
    holder: str | None


@dataclass(frozen=True, kw_only=True)
class Oom(OomFacts, Note):
    """An out-of-memory error. Training went on after it if a step from `next_step` on was stored."""

    kind = "oom"
    fit: int | None = None
    next_step: int = 0
    builds_graph: bool = False
    stated_cause: Literal["request", "outside"] | None = None  # what the kind of error points to
    breakdown: dict[Category, int] = field(default_factory=dict)
    tensors: list[LiveStorage] = field(default_factory=list)
    is_capped: bool = False  # the capacity is a limit on this process, below what there is
    is_pinned: bool = False  # it was the host's pinned memory that ran out

    # From the earlier steps of its stage
    batch_shape: tuple[int, ...] | None = None
    median_batch_shape: tuple[int, ...] | None = None  # only if no batch as large as this one has run
    expected_peak_bytes: int | None = None  # for a batch of this size
    gathered_bytes: int | None = None  # how far the level has risen since an evaluation began

    # What is in use already
    had_no_grad: bool = False  # as the step began
    is_checkpointed: bool = False
    is_expandable: bool = False
    has_half_activations: bool = False
    untried_options: tuple[str, ...] = ()  # of the optimizer that ran out
    weight_bits: int | None = None  # of most of the weights
    trained_bytes: int | None = None
    state_bytes: int | None = None  # the weights, with the gradients and optimizer state that they will have
