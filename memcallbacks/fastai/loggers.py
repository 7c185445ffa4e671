"""Sends metrics to the TensorBoard and W&B callbacks of a fastai 2 learner, on their own x axes."""

import sys
from typing import Any

from memcallbacks.run import Run
from memcallbacks.tracking import dashboards
from memcallbacks.tracking.metrics import Metrics


def _attached(learn: Any, class_name: str) -> list[Any]:
    """By name, since importing these classes needs packages that the user may lack."""
    return [cb for cb in learn.cbs if any(base.__name__ == class_name for base in type(cb).__mro__)]


def log_dir(learn: Any) -> str | None:
    """The folder that TensorBoard was given. One that it picks itself is known to rank 0 alone."""
    return next((str(cb.log_dir) for cb in _attached(learn, "TensorBoardCallback") if cb.log_dir), None)


class Loggers:
    """Make this after `before_fit`, where they switch themselves off on ranks other than 0."""

    def __init__(self, learn: Any) -> None:
        self._learn = learn
        self._tensorboards = [cb for cb in _attached(learn, "TensorBoardCallback") if cb.run]
        self._wandbs = [cb for cb in _attached(learn, "WandbCallback") if cb.run]

    def __bool__(self) -> bool:
        return bool(self._tensorboards or self._wandbs)

    def log(self, metrics: Metrics) -> None:
        for callback in self._tensorboards:
            for key, value in metrics.items():
                callback.writer.add_scalar(key, value, self._learn.train_iter)
        for callback in self._wandbs:
            # Without the callback's own step, W&B would move on, and drop what the callback logs next.
            sys.modules["wandb"].log(metrics, step=callback._wandb_step)

    def publish(self, run: Run) -> None:
        """After `after_fit`, where TensorBoard's callback has closed its writer. Writing opens it again."""
        writers = [callback.writer for callback in self._tensorboards]
        wandb_runs = [sys.modules["wandb"].run for _ in self._wandbs]
        try:
            dashboards.publish(run, writers + wandb_runs, self._learn.train_iter)
        finally:
            for writer in writers:
                writer.close()
