"""Notes a stage that builds an autograd graph although it does not train."""

import torch

from memcallbacks.capture.torch_private import nodes_made
from memcallbacks.events.decoder import Decoded
from memcallbacks.store.notes import NeedlessGraph
from memcallbacks.store.schema import StepRow
from memcallbacks.watchers.base import Fit, Watcher

_SHARE = 1 / 3  # of a training step's nodes. A custom autograd function takes a number even under `no_grad`


class GraphWatcher(Watcher):
    """Compares the autograd nodes that each step makes with those of a training step."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._nodes_at = self._training_nodes = 0
        self._had_gradients = False  # if not, then a step that makes nodes has turned them on for a reason
        self._noted: set[str] = set()

    def step_began(self, step: StepRow) -> None:
        self._nodes_at, self._had_gradients = nodes_made(), torch.is_grad_enabled()

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        if not rows:
            return
        stage, nodes = rows[0]["stage"], nodes_made() - self._nodes_at
        if stage == "train":
            self._training_nodes = nodes
        elif self._had_gradients and stage not in self._noted and 0 < _SHARE * self._training_nodes <= nodes:
            self._noted.add(stage)
            if not (decoded and any(op.phase == "backward" for op in decoded.ops)):
                self._fit.writer.note(NeedlessGraph(fit=self._fit.number, stage=stage))
