"""`MemoryBudget` for fastai 2."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner
from torch.nn.parallel import DistributedDataParallel

from memcallbacks.budget.keeper import Keeper
from memcallbacks.budget.training import Training
from memcallbacks.capture.objects import has_base
from memcallbacks.capture.patch import Override, intercept
from memcallbacks.fastai.v2_fit import CANCELS
from memcallbacks.planning.probe.passes import Backward
from memcallbacks.tracking.frameworks import FASTAI, RefusesLightning, RefusesTransformers


class MemoryBudget(RefusesLightning, RefusesTransformers, Keeper, Callback):
    """Keeps training within a memory budget, by recomputing the activations that cost least.

    >>> learn.fit(1, cbs=MemoryBudget("20GiB"))

    It plans from the learner's own step, and again for a larger batch. The trained weights are the same as
    without it. A budget that cannot be met raises `BudgetError` before the first step.
    """

    _framework = FASTAI
    order = 1000  # after every callback that changes the batch

    def before_batch(self) -> None:
        learn = self.learn
        if not learn.training or not len(learn.yb) or self is not _keeping(learn):
            return
        mixed = [each for each in learn.cbs if has_base(type(each), "MixedPrecision") and each.run]

        def step(batch: dict[str, Any], backward: Backward) -> None:
            learn.xb, learn.yb = batch["xb"], batch["yb"]
            with Override(learn, "_do_grad_opt", lambda _: backward(learn.loss_grad)), suppress(*CANCELS):
                learn._do_one_batch()
            for callback in mixed:  # the pass has left the autocast that it found entered
                callback.before_batch()

        # This step is about to replace them, and planning would keep them beside its own.
        learn.pred = learn.loss_grad = None
        training = Training(
            learn.model,
            step,
            [learn.opt],
            "never",  # its optimizer fills the gradients with zeros
            str([getattr(callback, "amp_mode", "mixed") for callback in mixed]),
            [*learn.cbs, learn],
            has_peers=isinstance(learn.model, DistributedDataParallel),
        )
        self._before_step(training, {"xb": learn.xb, "yb": learn.yb})


def _keeping(learn: Learner) -> MemoryBudget | None:
    """The budget that counts: the last, as `fit(cbs=...)` comes after the learner's own."""
    return next((each for each in reversed(learn.cbs) if isinstance(each, MemoryBudget)), None)


def _around_fit(run: Callable[[Learner], None], learn: Learner) -> None:
    """Take the plan off the model. No event fires after an exception."""
    budget = _keeping(learn)
    try:
        run(learn)
    finally:
        if budget:
            budget._end_fit()


intercept(Learner, "_do_fit", _around_fit)
