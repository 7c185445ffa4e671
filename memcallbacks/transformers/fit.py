"""Follows one `train`, `evaluate` or `predict`, from the call to its end.

No event marks the start of a micro-batch, or has the batch. So `training_step` and `prediction_step` are
overridden on the instance meanwhile, where they come before a subclass's own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import has_length

from memcallbacks.capture.patch import Override
from memcallbacks.options import Stage
from memcallbacks.tracking.tracker import Tracker
from memcallbacks.transformers.loggers import Loggers
from memcallbacks.watchers.oom.exception import find_oom


def start_tracker(
    tracker: Tracker,
    args: TrainingArguments,
    model: Any,
    optimizer: Any = None,
    loggers: Loggers | None = None,
) -> None:
    """Begin a fit in `output_dir`. A push uploads all there but the names that start with `_`."""
    models, optimizers = ([] if each is None else [each] for each in (model, optimizer))
    log_dir = f"{args.output_dir}/_local" if args.push_to_hub else str(args.output_dir)
    tracker.ensure_started(models, optimizers, log_dir=log_dir, logger=loggers)


class FollowedFit:
    """Drives the tracker through one fit. `position` tells several callbacks of one Trainer apart."""

    def __init__(self, trainer: Trainer, tracker: Tracker, loggers: Loggers, position: int) -> None:
        self.trainer, self._tracker, self._loggers = trainer, tracker, loggers
        self._state_key = f"memcallbacks_{position}" if position else "memcallbacks"
        self._stages: list[Stage] = []  # of the calls that are under way
        self._is_started = False
        self._epoch = self._batch_idx = 0  # of the next training batch

    @contextmanager
    def whole(self, stage: Stage) -> Iterator[None]:
        """The outermost call."""
        tracker = self._tracker
        with (
            Override(self.trainer, "training_step", self._training_step),
            Override(self.trainer, "prediction_step", self._prediction_step),
        ):
            try:
                with self.part(stage):
                    yield
            except BaseException as error:
                tracker.stop(_root(error))
                raise
            tracker.stop(summarize=stage == "train")

    @contextmanager
    def part(self, stage: Stage) -> Iterator[None]:
        """Any call. An error that leaves it need not end the fit: `auto_find_batch_size` tries again."""
        self._tracker.end_step()  # another callback may evaluate before our turn
        self._stages.append(stage)
        entries = len(self.trainer.state.log_history)
        try:
            yield
        except BaseException as error:
            if not self._is_started:
                self._tracker.set_up_failed(error, self._start)
            self._tracker.fail(_root(error))
            self._tracker.end_epoch(stage)
            raise
        finally:
            self._stages.pop()
        # An evaluation's loop returns all predictions, and they are freed only after its entry is logged.
        has_logged = len(self.trainer.state.log_history) > entries
        if has_logged or stage not in self._stages:
            self._end_epoch(stage, is_logged=has_logged)

    def _start(self) -> None:
        self._is_started, trainer = True, self.trainer
        with self._tracker.catch_faults():
            start_tracker(self._tracker, trainer.args, trainer.model, trainer.optimizer, self._loggers)
            self._tracker.begin_epoch(int(trainer.state.epoch or 0))

    def begin_training(self) -> None:
        """Start, or continue a checkpoint's run. The model, the optimizer and the state are ready by now."""
        directory = self._tracker.directory
        saved: Any = self.trainer.state.stateful_callbacks
        with self._tracker.catch_faults():
            directory.resume(saved.get(self._state_key, {}))
        self._start()
        with self._tracker.catch_faults():
            # Under our class's name, a Trainer that restores callbacks would replace this one with a copy.
            saved[self._state_key] = directory.state()
            self._epoch, self._batch_idx = _next_batch(self.trainer)
            self._loggers.find_dashboards()

    def begin_epoch(self) -> None:
        self.end_training_epoch()
        self._tracker.begin_epoch(self._epoch)

    def end_batches(self) -> None:
        """The epoch's batches are over. The epoch stays open, as the Trainer has yet to evaluate and save."""
        self._epoch, self._batch_idx = self._epoch + 1, 0

    def end_training_epoch(self) -> None:
        state = self.trainer.state
        is_logged = bool(state.log_history) and state.log_history[-1].get("step") == state.global_step
        self._end_epoch("train", is_logged=is_logged)

    def _end_epoch(self, stage: Stage, *, is_logged: bool) -> None:
        """End an epoch. Its metrics join the log's last entry if that is about it, and else the next."""
        if self._tracker.end_epoch(stage) and is_logged:
            with self._tracker.catch_faults():
                self._loggers.amend_last_entry()

    def _training_step(self, run: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        self._begin_step("train", self._batch_idx, args, kwargs)
        self._batch_idx += 1
        return run()

    def _prediction_step(self, run: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if (stage := self._stages[-1]) != "train":  # a subclass may call it as a part of its training step
            if not self._is_started:
                self._start()
            self._begin_step(stage, None, args, kwargs)
        return run()

    def _begin_step(self, stage: Stage, batch_idx: int | None, args: Any, kwargs: dict[str, Any]) -> None:
        batch = args[1] if len(args) > 1 else kwargs.get("inputs")
        self._tracker.begin_step(stage, batch, batch_idx, self.trainer.state.global_step)


def _next_batch(trainer: Trainer) -> tuple[int, int]:
    """The epoch and the batch that training begins with. A checkpoint's `epoch` is fractional."""
    args, loader = trainer.args, trainer.callback_handler.train_dataloader
    epoch, share = divmod(trainer.state.epoch or 0, 1)
    length = len(loader) if has_length(loader) else args.max_steps * args.gradient_accumulation_steps
    return int(epoch), 0 if args.ignore_data_skip else round(share * length)


def _root(error: BaseException) -> BaseException:
    """The out-of-memory error that the Trainer raised this one from, if any, so that it is reported once."""
    found = find_oom(error)
    return found[0] if found else error
