"""What a budget needs to know of a framework's training step."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from memcallbacks.planning.checkpoints import probe_of
from memcallbacks.planning.probe.passes import Backward, Probe, Step
from memcallbacks.planning.probe.sharded import unreduced_bytes


@dataclass
class Training:
    """The step, as it is for the batch that is about to run."""

    model: nn.Module  # with the wrappers that the step calls it through
    step: Step
    optimizers: Sequence[Any]
    zero_grad: str
    precision: str
    owners: Sequence[Any]  # other objects that the step may change
    has_peers: bool

    def probe(self, level: str) -> Probe:
        # FSDP2 may accumulate whole gradients, which the probe counts apart, in place of their shards.
        zero_grad = "before_forward" if unreduced_bytes(self.model) else self.zero_grad
        probe = probe_of(self.model, self._unreduced_step, self.optimizers, level, zero_grad)
        probe.owners = self.owners
        return probe

    def _unreduced_step(self, batch: Any, backward: Backward) -> None:
        """The step without DDP's reduction, which would reorder its buckets and advance a hook's state."""
        with ExitStack() as stack:
            # A static graph counts the calls of its first step, and does that wrongly without a reduction.
            if isinstance(ddp := self.model, DistributedDataParallel) and not ddp.static_graph:
                stack.callback(setattr, ddp, "require_forward_param_sync", ddp.require_forward_param_sync)
                stack.enter_context(ddp.no_sync())
            self.step(batch, backward)
