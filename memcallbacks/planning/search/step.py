"""A profiled training step, as plain data.

Time is counted in *ticks*: one for each allocation, and one for each moment that the probe marked.
A level only rises at an allocation, so the highest level at any tick is the true peak.
A *block* is an allocation, and is named by its tick.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

NO_BLOCK = -1  # stands for memory whose life no plan can change: weights, inputs, other devices


class Save(NamedTuple):
    """A tensor that autograd saved: when it was packed, first needed (if ever) and let go."""

    block: int
    packed: int
    unpacked: int | None
    released: int


class Reduction(NamedTuple):
    """A sum in a GPU's backward pass: the block of its result, and those of its scratch."""

    result: int
    scratch: list[int]


class Value(NamedTuple):
    """A tensor passed between modules. Equal tokens mean the same tensor with the same contents."""

    token: int | None
    block: int
    overwritten: bool = False  # changed in place between this moment and the end of the forward pass


@dataclass
class ModuleCall:
    """One call of a module's `forward`, over the ticks `start` to `end`."""

    name: str
    occurrence: int  # how many calls of this module came before it in the step
    start: int
    end: int
    nodes: tuple[int, int]  # autograd's node count at both ends
    inputs: list[Value]
    outputs: list[Value]
    copied_bytes: int = 0  # the buffers that a replay needs copies of
    n_modules: int = 1  # itself and all below it
    unit: str | None = None  # its FSDP unit
    refusal: str | None = None  # why it cannot be run twice
    children: list["ModuleCall"] = field(default_factory=list)


@dataclass
class OpCall:
    """One operator call that is not a view."""

    name: str
    start: int
    end: int
    reads: list[int]  # storage numbers, as are the next two
    writes: list[int]
    creates: list[int]
    written_bytes: int = 0
    replayable: bool = True


@dataclass
class Node:
    """The operators and saves from the making of one autograd node to the making of the next."""

    start: int
    module: str  # the innermost one
    ops: list[OpCall] = field(default_factory=list)


@dataclass
class Scope:
    """An outermost module call, whose nodes op-level plans count from its start."""

    name: str
    occurrence: int
    nodes: list[Node]
    end: int


@dataclass
class StepProfile:
    """The allocations and saves of one step. The arrays have one entry per tick."""

    base_bytes: int  # alive throughout
    size: np.ndarray  # 0 at a mark
    freed: np.ndarray  # the first tick at which the block would be gone if autograd saved nothing
    seconds: np.ndarray  # the time that a plain step has taken so far
    watched_seconds: np.ndarray  # at a mark, the time since the one before, as it was under the probe
    flops: np.ndarray  # the share of forward's that is done so far; 0 throughout if they were not counted
    pace: float  # the machine's, while the step was timed
    marks: np.ndarray  # the ticks that are marks
    forward_end: int
    saves: list[Save]  # in order; only those that the backward pass lets go
    fixed_saves: list[int] = field(default_factory=list)  # the ticks of those that no span may take in
    calls: list[ModuleCall] = field(default_factory=list)  # the outermost ones
    scopes: list[Scope] = field(default_factory=list)
    storage_blocks: list[int] = field(default_factory=list)  # by storage number
    requested: np.ndarray | None = None  # the sizes that were asked for, if the allocator rounds them up
    reductions: list[Reduction] = field(default_factory=list)
    scratch: np.ndarray | int = 0  # bytes that are taken at a tick alone, and are in no block
    checksum_s_per_byte: float = 0

    def __post_init__(self) -> None:
        self.packed = np.array([save.packed for save in self.saves], dtype=np.int64)

    @property
    def update_start(self) -> int:
        """The tick at which the optimizer's update begins. It lies between the last two marks."""
        return int(self.marks[-2])

    def timed_as(self, other: "StepProfile") -> "StepProfile":
        """This step with the times of another profile of it, which has the same marks but other blocks."""
        spent, watched = np.zeros((2, len(self.size)))
        spent[self.marks] = np.diff(other.seconds[other.marks], prepend=0)
        watched[self.marks] = other.watched_seconds[other.marks]
        return replace(self, seconds=spent.cumsum(), watched_seconds=watched, pace=other.pace)

    def saves_in(self, start: int, end: int) -> list[Save]:
        first, last = np.searchsorted(self.packed, (start, end))
        return self.saves[first:last]

    def can_hold(self, block: int) -> bool:
        """Whether keeping this block costs anything: not if Python keeps it through the backward pass."""
        return block != NO_BLOCK and self.freed[block] <= self.forward_end

    def levels(self, start: int, end: int, freed: np.ndarray | None = None) -> np.ndarray:
        """The bytes alive at each of these ticks, of the blocks that are born in them."""
        size = self.size[start:end]
        freed = self.freed[start:end] if freed is None else freed
        change = np.append(size, 0)
        np.subtract.at(change, np.minimum(freed, end) - start, size)
        return np.cumsum(change[:-1])
