"""Finds the steps, the epochs, the models and the optimizers of a loop that no trainer runs."""

import os
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from memcallbacks.capture import ranks
from memcallbacks.capture.tensors.scan import instances
from memcallbacks.capture.tensors.wrappers import parameters_in, roots_among, submodules
from memcallbacks.launch.signs import Signs
from memcallbacks.launch.trainers import FRAMEWORKS
from memcallbacks.options import Stage

if TYPE_CHECKING:
    from memcallbacks.tracking.tracker import Tracker

_MOST_SCANS = 4  # of the heap, for the model that a module is a part of
_MOST_SITES = 10_000


@dataclass
class _Step:
    """The open step. Its stage is a guess until a trained model is called, or a backward pass runs."""

    stage: Stage
    is_guess: bool
    sites: set[Hashable] = field(default_factory=set)
    updated: set[int] = field(default_factory=set)
    has_backward: bool = False
    has_fetched: bool = False


class PlainLoop:
    """Drives a tracker by the loop's signs.

    A step begins with the call of a model. It ends when every optimizer has stepped; or else, once its
    backward pass has run, when the loop asks for a batch or comes round to the same call.
    """

    def __init__(self, new_tracker: Callable[[], "Tracker"], root: str) -> None:
        self._new_tracker, self._root = new_tracker, root
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.begin()
        self._signs = Signs(self)

    def begin(self) -> None:
        self.tracker: Tracker | None = None
        self._step: _Step | None = None
        self._last_stage: Stage = "train"
        self._stages: dict[Hashable, Stage | None] = {}  # by site
        self._waiting: set[Hashable] = set()  # the sites since the last step
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._scans = self._epoch = 0
        self._fetched = self._training_data = 0  # ids of data sets
        self._has_trained = False

    # Signs

    def model_called(self, model: nn.Module, site: Hashable, batch: Any) -> None:
        site = (site, torch.is_grad_enabled(), model.training)
        if is_new := site not in self._stages:
            if len(self._stages) > _MOST_SITES:  # a model that is made anew for each step
                self._stages.clear()
            self._stages[site] = self._stage_of(model)
        stage, step = self._stages[site], self._step
        is_evident = not is_new or (stage == "train" and bool(self._optimizers))
        if not self.tracker and not is_evident and _expects_more():
            self._waiting.add(site)
            return
        if is_new or not self.tracker:
            self._watch(model)
        if step is None or (step.is_guess and not step.sites):
            self._begin_step(stage, batch)
        elif step.is_guess and (stage or site in step.sites):
            self._settle(step, stage or "val", batch, again=site in step.sites)
        elif self._is_over(step, site, stage, model):
            self._begin_step(stage, batch)
        assert self._step
        self._step.sites.add(site)

    def backward_begins(self) -> None:
        if (step := self._step) is None or step.stage != "train":
            sites = step.sites if step else self._waiting
            self._stages.update({site: "train" for site in sites if site[1]})  # type: ignore[index]
            self._drop_step()
            self._watch(None)
            step = self._begin_step("train", None)
            step.sites = sites
        elif step.has_backward and not step.sites:  # the compiler may hide the updates too
            step = self._begin_step("train", None)
        step.is_guess, step.has_backward, self._has_trained = False, True, True
        self._training_data = self._training_data or self._fetched

    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self._stages.clear()

    def optimizer_stepped(self, optimizer: Any) -> None:
        if id(optimizer) not in self._optimizers:  # it was copied or unpickled
            self.optimizer_made(optimizer)
        if step := self._step:
            step.updated.add(id(optimizer))
            if step.updated.issuperset(self._optimizers):
                self._end_step()
                if not step.sites:  # the models are called out of sight, in compiled code
                    self._begin_step(None, None)

    def batch_wanted(self, dataset: int, is_first: bool) -> None:
        self._fetched = dataset
        if step := self._step:
            step.has_fetched = True
            if not step.is_guess and self._is_complete(step) and step.sites:
                self._end_step()
        if self.tracker and is_first and dataset == self._training_data:
            was_blind = bool(self._step and not self._step.sites)
            self._drop_guess()
            self._end_step()
            self._epoch += 1
            self.tracker.end_epoch()
            self.tracker.begin_epoch(self._epoch)
            if was_blind:
                self._begin_step(None, None)

    # Steps

    def _stage_of(self, model: nn.Module) -> Stage | None:
        """What a call of this model says. That of a frozen helper, such as a teacher, says nothing."""
        if self._optimizers and not self._is_trained(model):
            return None
        return "train" if torch.is_grad_enabled() and model.training else "val"

    def _is_trained(self, model: nn.Module) -> bool:
        groups = (group for optimizer in self._optimizers.values() for group in optimizer.param_groups)
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        return not trained.isdisjoint(map(id, parameters_in(model)))

    def _is_complete(self, step: _Step) -> bool:
        awaits_backward = step.stage == "train" and (bool(self._optimizers) or self._has_trained)
        return step.has_backward or not awaits_backward

    def _is_over(self, step: _Step, site: Hashable, stage: Stage | None, model: nn.Module) -> bool:
        if site in step.sites:
            return self._is_complete(step) or step.has_fetched
        # A training step may well call its model without gradients, but hardly in evaluation mode.
        is_other = stage not in (None, step.stage) and (step.stage != "train" or not model.training)
        return is_other and self._is_complete(step)

    def _settle(self, step: _Step, stage: Stage, batch: Any, *, again: bool) -> None:
        if stage == step.stage and not again:
            step.is_guess = False
        else:
            step.is_guess = stage != step.stage
            self._begin_step(stage, batch)

    def _begin_step(self, stage: Stage | None, batch: Any) -> _Step:
        assert self.tracker
        self._drop_guess()
        self._end_step()
        self._last_stage = stage or self._last_stage
        self.tracker.begin_step(self._last_stage, batch, None, None)
        self._step, self._waiting = _Step(self._last_stage, is_guess=stage is None), set()
        return self._step

    def _end_step(self) -> None:
        if self.tracker and self._step:
            self._step = None
            self.tracker.end_step()

    def _drop_step(self) -> None:
        if self.tracker and self._step:
            self._step = None
            self.tracker.discard_step()

    def _drop_guess(self) -> None:
        if self._step and self._step.is_guess:
            self._drop_step()

    def _watch(self, called: nn.Module | None) -> None:
        """Begin the fit, or name its models anew: those that are called or trained, each as a whole."""
        known = {id(part) for model in self._models.values() for part in submodules(model)}
        if not self.tracker or (called is not None and id(called) not in known):
            self._scans += 1
            modules = instances(nn.Module) if self._scans <= _MOST_SCANS else [*self._models.values(), called]
            for model in roots_among(modules):
                if self._is_trained(model) or any(part is called for part in submodules(model)):
                    self._models[id(model)] = model
        self.tracker = self.tracker or self._new_tracker()
        models = roots_among(self._models.values())
        self.tracker.ensure_started(models, list(self._optimizers.values()), self._root)

    # The end

    def close(self) -> None:
        """Make way for a trainer, or for a tracker of the script's own."""
        self.end(None, needs_run=False)
        self._signs.close()

    def end(self, error: BaseException | None, *, needs_run: bool) -> None:
        if needs_run:  # all of its memory is in the time before this step
            self._watch(None)
            if not error:
                self._begin_step("train", None)
        elif not error and self._step and self._step.stage == "train" and not self._is_complete(self._step):
            self._drop_step()
        if self.tracker:
            self.tracker.stop(error)
            self.begin()


def _expects_more() -> bool:
    """Whether a trainer, a tracker or a process group may follow, so that a lone call is likely set-up."""
    awaits_ranks = "WORLD_SIZE" in os.environ and not ranks.is_distributed()
    return awaits_ranks or any(name in sys.modules for name in (*FRAMEWORKS, "memcallbacks.loop"))
