"""The facts about a fit that fit no table. Watchers write them, and `diagnosis` reads them.

A reader ignores kinds and fields that it does not know, so every field needs a default.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypedDict, TypeVar

from memcallbacks.events.model import Category, Phase
from memcallbacks.options import Stage

Status = Literal["finished", "failed", "interrupted", "stopped", "running", "killed"]
Verdict = Literal["leak", "accumulation", "bounded"]
Form = Literal["container", "graph", "tensor", "cycle"]

# The topics of messages that a reader acts on. A watcher that fails has its class's name for a topic.
FAULT, STORE, LEAK = "fault", "store", "leak"
LEAK_SEARCH = ("LeakWatcher", "HostWatcher")
# What a simulated run may have wrong has topics that begin with `DOUBT`.
DOUBT = "simulated "
OTHER_PATH, NO_WORKSPACE, CAUGHT = f"{DOUBT}values", f"{DOUBT}workspace", f"{DOUBT}caught"


@dataclass(frozen=True, kw_only=True)
class Note:
    """One line of `notes.jsonl`. The writer fills in its time."""

    kind: ClassVar[str]
    time_s: float = 0


@dataclass(frozen=True, kw_only=True)
class Opened(Note):
    """A fit began. `start` counts the run's earlier starts, and `pid_since` is when its process began."""

    kind = "opened"
    host: str = ""
    pid: int = 0
    pid_since: float = 0
    world_size: int = 1
    start: int = 0
    torch: str = ""
    cudnn_benchmark: bool = False
    engine: str = "profiler"  # the only one before release 0.4.0
    simulated: str | None = None  # the card's name


@dataclass(frozen=True, kw_only=True)
class Closed(Note):
    """A fit ended."""

    kind = "closed"
    status: Status = "finished"


@dataclass(frozen=True, kw_only=True)
class Message(Note):
    """A warning that the user got, which the summary repeats."""

    kind = "message"
    topic: str = ""
    message: str = ""


@dataclass(frozen=True, kw_only=True)
class HostSample(Note):
    """The pages of files that the process maps, and the private memory of one of its loader workers."""

    kind = "host"
    fit: int = 0
    step: int = 0
    mapped_bytes: int | None = None
    worker_bytes: int | None = None
    worker_pid: int | None = None
    workers: int = 0


@dataclass(frozen=True, kw_only=True)
class Growth(Note):
    """What is known so far of a variable that was seen to grow.

    An "accumulation" is let go at times, and what is "bounded" cannot go on growing, or did not. A "graph"
    is one tensor whose graph reaches ever further back, a "tensor" is one that is made ever longer, and a
    "cycle" is garbage. Rates are per step of `stage`, or of any stage if that is None.
    """

    kind = "holder"
    holder: str = ""
    scope: str = ""
    verdict: Verdict = "bounded"
    form: Form = "container"
    fit: int | None = None
    stage: Stage | None = None
    first_step: int | None = None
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

    @property
    def is_leak(self) -> bool:
        return self.verdict == "leak"

    @property
    def total_bytes(self) -> int:
        steps = self.graphs / self.graphs_per_step if self.graphs_per_step else 0
        return self.tensor_bytes + self.host_bytes + round(steps * self.saved_bytes_per_step)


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


KINDS = {each.kind: each for each in (Opened, Closed, Message, HostSample, Growth, Oom)}
N = TypeVar("N", bound=Note)


def only(kind: type[N], notes: Iterable[Note]) -> list[N]:
    return [note for note in notes if isinstance(note, kind)]
