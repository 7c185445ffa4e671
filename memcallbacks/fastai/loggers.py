"""Sends metrics to the TensorBoard and W&B callbacks of a fastai 2 learner, on their own x axes."""

import sys
from typing import Any

from memcallbacks.capture.objects import has_base
from memcallbacks.run import Run
from memcallbacks.tracking import dashboards
from memcallbacks.tracking.metrics import MetricLogger, Metrics


def _attached(learn: Any, class_name: str) -> list[Any]:
    return [cb for cb in learn.cbs if has_base(type(cb), class_name)]


def log_dir(learn: Any) -> str | None:
    """The folder that TensorBoard was given. One that it picks itself is known to rank 0 alone."""
    return next((str(cb.log_dir) for cb in _attached(learn, "TensorBoardCallback") if cb.log_dir), None)


class Loggers(MetricLogger):
    """A learner's loggers. Make it after `before_fit`, where they switch off on ranks other than 0."""

    def __init__(self, learn: Any) -> None:
        super().__init__()
        self._learn = learn
        self._tensorboards = [cb for cb in _attached(learn, "TensorBoardCallback") if cb.run]
        self._wandbs = [cb for cb in _attached(learn, "WandbCallback") if cb.run]

    def log(self, metrics: Metrics, *, ends_training_epoch: bool = False) -> None:
        for callback in self._tensorboards:
            for key, value in metrics.items():
                callback.writer.add_scalar(key, value, self._learn.train_iter)
        for callback in self._wandbs:
            # Without the callback's own step, W&B would move on, and drop what the callback logs next.
            sys.modules["wandb"].log(metrics, step=callback._wandb_step)

    def publish(self, run: Run) -> None:
        """Send the timeline. TensorBoard's callback has closed its writer by now, and writing reopens it."""
        writers = [callback.writer for callback in self._tensorboards]
        wandb_runs = [sys.modules["wandb"].run for _ in self._wandbs]
        try:
            dashboards.publish(run, writers + wandb_runs, self._learn.train_iter)
        finally:
            for writer in writers:
                writer.close()
