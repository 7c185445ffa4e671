"""All that a new framework needs is an `Adapter` and a `MetricLogger`."""

import pickle

import torch

from memcallbacks.tracking.adapter import Adapter
from memcallbacks.tracking.metrics import MetricLogger
from tests.support import MIB


class EveryThirdStep(MetricLogger):
    def __init__(self, history):
        super().__init__()
        self.history, self.steps = history, 0

    def is_due(self):
        self.steps += 1
        return self.steps % 3 == 0

    def log(self, metrics, *, ends_training_epoch=False):
        self.history.append(metrics)

    def publish(self, run):
        self.history.append(len(run.steps()))


class Framework(Adapter):
    def fit(self, history, **spikes_by_stage):
        for epoch in range(2):
            self._tracker.ensure_started([], [], logger=EveryThirdStep(history))
            self._tracker.begin_epoch(epoch)
            for stage, spikes in spikes_by_stage.items():
                for mib in spikes:
                    self._tracker.begin_step(stage, None, None, None)
                    torch.empty(mib * MIB, dtype=torch.uint8)
                    self._tracker.end_step()
                self._tracker.end_epoch(stage)
        self._tracker.stop()


def test_a_new_adapter_gets_options_metrics_results_and_pickling():
    memory, history = Framework(trace="none", verbose=False), []
    memory.fit(history, sanity=[9], train=[1, 5, 2], val=[3, 1])
    steps = pickle.loads(pickle.dumps(memory)).results.steps()
    assert (set(steps.fit), steps.traced.any()) == ({0}, False)

    *logged, published = history
    start = steps.start_bytes[0] / MIB
    peaks = [{key: value - start for key, value in each.items() if "peak" in key} for each in logged]
    assert peaks == 2 * [
        {"memory/train/peak_mib": 5},
        {"memory/train/epoch_peak_mib": 5},
        {"memory/val/peak_mib": 3, "memory/val/epoch_peak_mib": 3},
    ]
    assert published == 12
