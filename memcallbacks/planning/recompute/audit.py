"""Decides whether a rebuilt tensor is the one that was dropped, before `backward()` returns."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.autograd.function import BackwardCFunction

from memcallbacks.capture.torch_private import in_backward, nodes_made
from memcallbacks.errors import RecomputeError, warn
from memcallbacks.planning.recompute import fingerprints
from memcallbacks.planning.recompute.fingerprints import Fingerprint, differences

# Kernels that save scratch space, or padding, and leave parts of it unwritten.
_SAVES_SCRATCH = re.compile("Attention|BatchNorm|Ctc|EmbeddingBag|Gru|Lstm|Rnn|Generated|CppNode|Compiled")
# The only kernels of torch whose result on the CPU depends on the order of its threads.
_RACES_ON_CPU = re.compile("(Unsafe)?(Index)?Put")


class Audit:
    """What is known about one span in one forward pass, to judge its rebuilt tensors by.

    A device's kernels may add in another order each time, so a small difference proves nothing there.
    Inputs are only read, so their fingerprints tell whether something else is to blame.
    """

    def __init__(self, span: object) -> None:
        self.span = span
        self.first_node = nodes_made() - 1
        self.inputs: list[tuple[Fingerprint, Fingerprint]] = []
        self._watched: dict[int, tuple[torch.Tensor, Fingerprint]] = {}

    def watch(self, inputs: Iterable[torch.Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in inputs:
                if not fingerprints.is_on_host(tensor) and id(tensor) not in self._watched:
                    self._watched[id(tensor)] = tensor, Fingerprint(tensor)

    def before_replay(self) -> None:
        watched, self._watched = self._watched, {}
        self.inputs = [(first, Fingerprint(tensor)) for tensor, first in watched.values()]

    def mismatch(self) -> RecomputeError:
        return RecomputeError(
            f"Cannot recompute {self.span}: the second run gave other tensors than the first, so do not use "
            "this step's gradients. Either a weight or an input was written through `.data` or NumPy before "
            "backward, or the span depends on something that cannot be put back, such as a global variable "
            'or a closure. Keep such state on the module, or try level="op".'
        )

    def warn_of_rounding(self) -> None:
        warn(
            f"recomputing {self.span} did not give the same bits as the forward pass. That is harmless if "
            "one of its kernels is not deterministic. To find out, call "
            "torch.use_deterministic_algorithms(True), under which any difference is an error."
        )


class Comparison(NamedTuple):
    """A dropped tensor and the one that was rebuilt for it, which are not yet known to be equal."""

    audit: Audit
    first: Fingerprint
    second: Fingerprint
    requires_grad: bool

    def settle(self) -> None:
        """Called as backward takes the tensor. On a device, the verdict waits until backward ends."""
        node = torch._C._current_autograd_node()
        if not in_backward() or node is None or (not self.requires_grad and _saves_scratch(node)):
            return
        if self.first.on_device or self.audit.inputs:
            _Verdict.of_this_backward().comparisons.append(self)
        elif _must_repeat() or not _follows_a_race(node, self.audit.first_node):
            raise self.audit.mismatch()
        else:
            self.audit.warn_of_rounding()


class _Verdict:
    """The comparisons of one backward pass. Only autograd's engine keeps it alive."""

    def __init__(self) -> None:
        self.comparisons: list[Comparison] = []

    @classmethod
    def of_this_backward(cls) -> "_Verdict":
        task = torch._C._current_graph_task_id()
        if (verdict := _verdicts.get(task)) is None:
            verdict = _verdicts[task] = cls()
            torch.autograd.Variable._execution_engine.queue_callback(verdict.give)
        return verdict

    def give(self) -> None:
        comparisons, self.comparisons = self.comparisons, []
        differ = differences([(each.first, each.second) for each in comparisons])
        failed = [each for each, differs in zip(comparisons, differ, strict=True) if differs]
        for each in failed:
            if _must_repeat() or each.first.is_far_from(each.second):
                raise each.audit.mismatch()
        for audit in dict.fromkeys(each.audit for each in failed):
            if any(differences(audit.inputs)):
                raise audit.mismatch()
            audit.warn_of_rounding()


_verdicts: WeakValueDictionary[int, _Verdict] = WeakValueDictionary()  # by backward pass


def _must_repeat() -> bool:
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not warns_only


def _saves_scratch(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) or bool(_SAVES_SCRATCH.search(node.name()))


def _follows_a_race(node: Any, first_node: int) -> bool:
    """Whether the span's graph, up to this node, has a kernel whose threads may add in any order."""
    waiting, seen = [node] if torch.get_num_threads() > 1 else [], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first_node:
            if _RACES_ON_CPU.match(node.name()):
                return True
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return False
