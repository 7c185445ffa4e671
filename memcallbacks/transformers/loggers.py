"""Sends metrics to a Trainer's `log_history` and to its `report_to` loggers."""

import weakref
from typing import Any

from transformers import Trainer

from memcallbacks.capture.objects import bases_of, has_base, module_of
from memcallbacks.run import Run
from memcallbacks.tracking import dashboards
from memcallbacks.tracking.metrics import PREFIX, MetricLogger, Metrics, merge


class Loggers(MetricLogger):
    """Keeps metrics for the Trainer's next entry. Scripts count on its entries, so we add none."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = weakref.ref(trainer)  # this outlives the fit, and must not keep the model alive
        self._waiting: Metrics = {}
        self._dashboards: list[Any] = []

    def log(self, metrics: Metrics, *, ends_training_epoch: bool = False) -> None:
        merge(self._waiting, metrics)

    def take(self, trainer: Trainer) -> Metrics:
        """The metrics since this Trainer's last entry."""
        if trainer is not self._trainer():
            return {}
        while self._pending:
            self.log(self._pending.popitem()[1])
        metrics, self._waiting = self._waiting, {}
        return metrics

    def amend_last_entry(self) -> None:
        """Add what waits to the entry that the Trainer has already made, and send it to the loggers."""
        trainer: Any = self._trainer()
        trainer.state.log_history[-1].update(metrics := self.take(trainer))
        for logger in _reporters(trainer):
            logger.on_log(trainer.args, trainer.state, trainer.control, logs={**metrics}, model=trainer.model)

    def find_dashboards(self) -> None:
        """Note the loggers' writers and runs, which they let go of before the fit ends."""
        trainer: Any = self._trainer()
        reporters = _reporters(trainer) if trainer.is_world_process_zero() else []
        self._dashboards = [found for each in reporters if (found := _dashboard(each)) is not None]

    def publish(self, run: Run) -> None:
        """Send the timeline. TensorBoard's callback has closed its writer by now, and writing reopens it."""
        trainer: Any = self._trainer()
        targets, self._dashboards = self._dashboards, []
        try:
            dashboards.publish(run, targets, trainer.state.global_step)
        finally:
            for target in targets:
                if has_base(type(target), "SummaryWriter"):
                    target.close()


def without_ours(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if not str(key).startswith(PREFIX)}


def _reporters(trainer: Trainer) -> list[Any]:
    """The callbacks that `report_to` stands for."""
    return [
        callback
        for callback in trainer.callback_handler.callbacks
        if any(module_of(base).startswith("transformers.integrations") for base in bases_of(type(callback)))
    ]


def _dashboard(callback: Any) -> Any:
    if has_base(type(callback), "TensorBoardCallback"):
        return callback.tb_writer
    if has_base(type(callback), "WandbCallback"):
        return callback._wandb and callback._wandb.run
    return callback._ml_flow.active_run() if has_base(type(callback), "MLflowCallback") else None
