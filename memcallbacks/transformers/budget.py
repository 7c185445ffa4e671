"""`MemoryBudget` for Hugging Face's Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from memcallbacks.budget.keeper import Keeper
from memcallbacks.budget.training import Training
from memcallbacks.capture.patch import Override
from memcallbacks.errors import PlanError
from memcallbacks.planning.probe.passes import Backward
from memcallbacks.tracking.frameworks import FASTAI, TRANSFORMERS, RefusesFastai, RefusesLightning

_STATE_KEY = "memcallbacks_budget"  # under our class's name, a Trainer would replace the callback with a copy


class MemoryBudget(RefusesLightning, RefusesFastai, Keeper, TrainerCallback):
    """Keeps training within a memory budget, by recomputing the activations that cost least.

    >>> Trainer(model, args, train_dataset=data, callbacks=[MemoryBudget("20GiB")]).train()

    It plans from the Trainer's own step, and again for a larger batch. The trained weights are the same as
    without it. A budget that cannot be met raises `BudgetError` before the first step.
    """

    _framework = TRANSFORMERS
    _is_followed = False
    _not_pickled = (*Keeper._not_pickled, "_is_followed")

    def on_train_begin(self, args: Any = None, state: TrainerState | None = None, *_: Any, **__: Any) -> None:
        if args is None or state is None:
            self._refuse(FASTAI)
        if not self._is_followed:
            raise PlanError(
                "MemoryBudget cannot follow this Trainer: it has a training loop of its own, or another "
                "budget. Keep one budget, or use memcallbacks.plan_checkpoints."
            )
        saved: Any = state.stateful_callbacks
        if _STATE_KEY in saved:
            self._entries.load(saved[_STATE_KEY])

    def _training_step(self, trainer: Trainer, run: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        model, batch = _model_and_batch(*args, **kwargs)
        if self._budgeted is None or not model.training:
            model.train()  # as the step is about to, which gives some layers another `forward`

        def step(_: Any, backward: Backward) -> None:
            with (
                Override(trainer.accelerator, "backward", lambda _, loss, **__: backward(loss)),
                Override(trainer, "log", lambda *_, **__: None),
            ):
                run()

        options = trainer.args
        training = Training(
            model,
            step,
            [trainer.optimizer],
            "never" if options.gradient_accumulation_steps > 1 else "before_forward",
            str(trainer.accelerator.mixed_precision),
            [trainer],
            has_peers=options.world_size > 1,
        )
        count = len(self._entries.all)
        self._before_step(training, batch)
        saved: Any = trainer.state.stateful_callbacks
        if len(self._entries.all) > count or _STATE_KEY not in saved:
            saved[_STATE_KEY] = self._entries.state()
        return run()


def _model_and_batch(model: Any, inputs: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    return model, inputs


def around_training(method: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Show a Trainer's budget each micro-batch, as no event does, and take its plan off at the end."""
    budget = next(
        (each for each in trainer.callback_handler.callbacks if isinstance(each, MemoryBudget)), None
    )
    if budget is None or budget._is_followed:
        return method(trainer, *args, **kwargs)
    budget._is_followed = True
    try:
        with Override(trainer, "training_step", partial(budget._training_step, trainer)):
            return method(trainer, *args, **kwargs)
    finally:
        budget._is_followed = False
        budget._end_fit()
