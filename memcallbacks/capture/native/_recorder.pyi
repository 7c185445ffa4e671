"""The C extension. Ids stand for texts and stacks, and are good until the last reader closes."""

from collections.abc import Callable
from mmap import mmap
from types import CodeType

import numpy as np

# A device's peak, its reserved peak, where the first was (op, stack, in forward), and its signature.
Gauge = tuple[int, int, tuple[int, int, int], int]
# The ring's position, the time in ticks, the step's thread and its signature, the CPU's level, whether that
# was too low, and the gauges of the CPU, `cuda:0` and so on since the last reading.
Reading = tuple[int, int, int, int, int, bool, list[Gauge]]

class Reader:
    """One user of the process's recorder. The first hooks torch and sets the memory, and the last unhooks."""

    def __new__(cls, memory_bytes: int, wants_ops: bool, /) -> Reader: ...
    def set_wants(self, cpu: bool, unnamed_modules: bool, /) -> None: ...
    def set_page(self, page: mmap, /) -> None: ...
    def read(self) -> Reading: ...
    def begin_step(self, seed: int, may_follow_script: bool, /) -> Reading: ...
    def end_step(self) -> Reading: ...
    def records(self, first: int, end: int, /) -> bytes | None:
        """None if the ring no longer has the first. Ask before the next step begins."""
    def slack(self) -> bytes:
        """That of the step which has ended. Ask before the next begins."""
    def close(self) -> None: ...

def set_program(module_call: CodeType, step: CodeType, optimizer_local: int, libraries: bytes, /) -> None: ...
def set_layout(storage: int, sizes: int, data: int, /) -> None: ...
def measure_calls(sequence: int, work: Callable[[], object], /) -> bool:
    """Find the rest of torch's layout. `work` runs a node that has this number, and then `torch.cat`."""

def name_module(address: int, named_as: int, /) -> None:
    """Have stacks tell this module from others, as the one at `named_as`. 0 undoes that."""

def is_counted(address: int, /) -> bool: ...
def find_inside(addresses: np.ndarray, is_thorough: bool, /) -> bytes:
    """Whether each of some sorted addresses is in a counted block.

    Among very many blocks it tries only their starts, unless it `is_thorough`.
    """

def count_blocks(addresses: np.ndarray, sizes: np.ndarray, /) -> None:
    """Count those of the CPU allocator's blocks that are not counted yet."""

def change_level(address: int, size: int, /) -> None:
    """Count memory that the allocator does not report; or with a negative size, its end."""

def pause(paused: bool, /) -> bool:
    """Leave out this thread's ops, but not its allocations. Returns what it was before."""

def text(id: int, /) -> str: ...
def frame(id: int, /) -> tuple[int, int, int, int, int, int]:
    """The ids of its caller, file and function; its line and owner; and whether only that owner has it."""

def is_full() -> bool:
    """Whether some text or stack has found no room."""

def skip_stacks(skips: bool, /) -> bool:
    """Read no Python stacks, on any thread. Returns what it was before."""
