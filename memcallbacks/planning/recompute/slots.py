"""What autograd saves in place of a tensor, and the tape that can fill it in again."""

import threading
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch

from memcallbacks.errors import RecomputeError
from memcallbacks.planning.recompute.audit import Audit, Comparison
from memcallbacks.planning.recompute.fingerprints import Fingerprint
from memcallbacks.planning.recompute.tensors import VersionCheck, detached
from memcallbacks.planning.search.problem import ModuleSpan, OpSpan

PlanSpan = TypeVar("PlanSpan", ModuleSpan, OpSpan)


class _Thread(threading.local):
    """Whether this thread is in a replay."""

    replaying = False


thread = _Thread()


class Slot:
    """Holds a saved tensor, or the tape that will rebuild it."""

    __slots__ = (
        "__weakref__",
        "check",
        "comparison",
        "fingerprint",
        "layout",
        "requires_grad",
        "tape",
        "tensor",
    )

    def __init__(self, tensor: torch.Tensor, tape: "Tape | None" = None, *, keep: bool = False) -> None:
        self.tape = tape
        self.tensor: torch.Tensor | None = None
        self.fingerprint: Fingerprint | None = None
        self.comparison: Comparison | None = None
        with torch._C.DisableTorchFunction():
            self.layout, self.requires_grad = _layout(tensor), tensor.requires_grad
        if tape and not keep:
            self.fingerprint = Fingerprint(tensor)
            self.check = VersionCheck(tensor, keep=False)
        else:
            # Autograd keeps a parameter itself, and so sees what is assigned to its `.data` later.
            self.tensor = tensor if type(tensor) is torch.nn.Parameter else detached(tensor)
            self.check = VersionCheck(self.tensor)

    def unpack(self) -> torch.Tensor:
        # Autograd skips this check of its own for every tensor that goes through a hook.
        if self.check.changed():
            raise RecomputeError(
                f"A tensor needed for the gradient ({self.layout[1]}, shape {list(self.layout[0])}) has "
                "been modified by an inplace operation. This fails without a plan too: make it out of place."
            )
        if self.tape:
            self.tape.rebuild()
        if self.comparison:
            self.comparison.settle()
        assert self.tensor is not None
        return self.tensor

    def fill(self, tensor: torch.Tensor) -> None:
        """Take the rebuilt tensor. Whether other values in it matter is decided when backward uses it."""
        assert self.tape
        audit, first = self.tape.audit, self.fingerprint
        with torch._C.DisableTorchFunction():
            if _layout(tensor) != self.layout:
                raise audit.mismatch()
        if first:
            second = Fingerprint(tensor)
            if first.on_device or not first.matches(second):
                self.comparison = Comparison(audit, first, second, self.requires_grad)
            self.tensor = detached(tensor)
        self.tape = self.fingerprint = None


def _layout(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return () if tensor.is_nested else tuple(tensor.shape), tensor.dtype


class Tape(ABC, Generic[PlanSpan]):
    """The record of one span in one forward pass. Only its slots keep it alive."""

    def __init__(self, span: PlanSpan) -> None:
        self.span: PlanSpan = span
        self.audit = Audit(span)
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
                self.audit.before_replay()
                self.replay()
            finally:
                thread.replaying = before
            self._failure = None

    @abstractmethod
    def replay(self) -> None:
        """Fill the slots and let go of all else. The tracker knows the phase `recompute` by this name."""

    def refusal(self, reason: str) -> RecomputeError:
        return RecomputeError(f"Cannot recompute {self.span}: {reason}.")
