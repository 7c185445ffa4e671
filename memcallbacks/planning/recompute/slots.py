"""What autograd saves in place of a tensor, and the tape that can fill it in again."""

import threading
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch

from memcallbacks.errors import RecomputeError
from memcallbacks.planning.recompute.tensors import Fingerprint, VersionCheck, detached
from memcallbacks.planning.search.problem import ModuleSpan, OpSpan

PlanSpan = TypeVar("PlanSpan", ModuleSpan, OpSpan)


class _Thread(threading.local):
    """Whether this thread is in a replay."""

    replaying = False


thread = _Thread()


class Slot:
    """Holds a saved tensor, or the tape that will rebuild it."""

    __slots__ = ("__weakref__", "check", "fingerprint", "layout", "tape", "tensor")

    def __init__(self, tensor: torch.Tensor, tape: "Tape | None" = None) -> None:
        self.tape = tape
        self.tensor = None if tape else detached(tensor)
        self.check = VersionCheck(tensor, keep=False) if self.tensor is None else VersionCheck(self.tensor)
        self.layout = _layout(tensor)
        self.fingerprint = Fingerprint(tensor) if tape and tape.checked else None

    def unpack(self) -> torch.Tensor:
        # Autograd skips this check of its own for every tensor that goes through a hook.
        if self.check.changed():
            raise RecomputeError(
                f"A tensor needed for the gradient ({self.layout[1]}, shape {list(self.layout[0])}) has "
                "been modified by an inplace operation. This fails without a plan too: make it out of place."
            )
        if self.tape:
            self.tape.rebuild()
        assert self.tensor is not None
        return self.tensor

    def fill(self, tensor: torch.Tensor) -> bool:
        """Take the rebuilt tensor, unless it is seen to differ from the one that was dropped."""
        before = self.fingerprint
        if _layout(tensor) != self.layout or (before and not before.matches(Fingerprint(tensor))):
            return False
        self.tensor, self.tape, self.fingerprint = detached(tensor), None, None
        return True


def _layout(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    with torch._C.DisableTorchFunction():
        return () if tensor.is_nested else tuple(tensor.shape), tensor.dtype


class Tape(ABC, Generic[PlanSpan]):
    """The record of one span in one forward pass. Only its slots keep it alive."""

    def __init__(self, span: PlanSpan, proven: set[PlanSpan]) -> None:
        self.span: PlanSpan = span
        self._proven: set[PlanSpan] = proven
        self.checked = span not in proven  # whether rebuilt values are compared with the first ones
        self.replayed = False
        self._failure: str | None = None
        self._lock = threading.RLock()  # each device has a backward thread of its own

    def rebuild(self) -> None:
        with self._lock:
            if self._failure:
                raise self.refusal(self._failure)
            if self.replayed:
                return
            self.replayed, self._failure = True, "an earlier try failed halfway. Run the forward pass again"
            before, thread.replaying = thread.replaying, True
            try:
                self.replay()
            finally:
                thread.replaying = before
            self._failure = None
            self._proven.add(self.span)

    @abstractmethod
    def replay(self) -> None:
        """Fill the slots and let go of all else. The tracker knows the phase `recompute` by this name."""

    def refusal(self, reason: str) -> RecomputeError:
        return RecomputeError(f"Cannot recompute {self.span}: {reason}.")

    def mismatch(self) -> RecomputeError:
        return self.refusal(
            "the second run gave other tensors than the first. It depends on something that cannot be put "
            'back, such as a global variable or a random generator of its own. Try level="op"'
        )
