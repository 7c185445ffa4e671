"""A script's few steps on the simulated GPU, from inside its process."""

import sys
import time
from collections import Counter
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from memcallbacks.capture.patch import intercept
from memcallbacks.simulation.doubts import Doubts
from memcallbacks.simulation.one_rank import OneRank
from memcallbacks.simulation.weights import leave_weights_unwritten
from memcallbacks.simulation.writes import switch_off_writes
from memcallbacks.store.notes import CAUGHT, DOUBT
from memcallbacks.units import counted

# The first update makes the optimizer's state, so only the steps up to the second have all that there is.
_UPDATES, _FEWEST_STEPS, _MOST_STEPS = 2, 5, 1000


class Trial:
    """Prepares the process, and knows when it has run enough and what its answer is worth."""

    def __init__(self, scratch: str) -> None:
        switch_off_writes(scratch)
        self._doubts, self._rank = Doubts(), OneRank()
        self._updates: Counter[int] = Counter()  # by optimizer
        self._steps = self._earlier_errors = 0
        register_post_import_hook(self._meet_torch, "torch")
        register_post_import_hook(self._meet_fastai, "fastai.optimizer")

    def _meet_torch(self, torch: ModuleType) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        leave_weights_unwritten(torch)
        register_optimizer_step_post_hook(self._count_update)

    def _meet_fastai(self, module: ModuleType) -> None:
        def around(step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            step(optimizer, *args, **kwargs)
            self._count_update(optimizer)

        intercept(module.Optimizer, "step", around)

    def _count_update(self, optimizer: Any, *_: Any) -> None:
        if not sys.modules["torch"].compiler.is_compiling():
            self._updates[id(optimizer)] += 1

    def fit_begins(self) -> None:
        """Forget what a search for a batch size or a learning rate did."""
        self._updates.clear()
        self._earlier_errors = _allocator_errors()

    def has_enough(self, training_steps: int) -> bool:
        """It is asked as each step is about to begin."""
        self._steps += 1
        return self._steps > _MOST_STEPS or (training_steps >= _FEWEST_STEPS and self._has_settled())

    def _has_settled(self) -> bool:
        return min(self._updates.values(), default=0) >= _UPDATES

    def messages(self, *, was_stopped: bool, has_failed: bool) -> dict[str, str]:
        """What the answer needs beside the run's figures, by topic."""
        messages = self._doubts.messages()
        if was_stopped and not self._has_settled():
            messages[f"{DOUBT}updates"] = (
                "The peak may be a lower bound: the script was stopped before an optimizer's second update, "
                "and the first makes its state. If it trains, give more `--steps`."
            )
        if not has_failed and (errors := _allocator_errors() - self._earlier_errors):
            messages[CAUGHT] = f"Memory ran out {counted(errors, 'time')}, and the script went on."
        if self._rank.world_size:
            messages[f"{DOUBT}ranks"] = f"This is rank 0 of {self._rank.world_size}. Others may hold more."
        return messages

    def end(self) -> None:
        time.sleep(0.05)  # torch aborts if Python ends while autograd's thread still waits for the GIL


def _allocator_errors() -> int:
    cuda = sys.modules["torch"].cuda
    devices = range(cuda.device_count() if cuda.is_initialized() else 0)
    return sum(cuda.memory_stats(device).get("num_ooms", 0) for device in devices)
