"""Small fastai 2 learners, and checks that several files share."""

import sys

import torch
from fastai.callback import progress, schedule, training  # noqa: F401  (they patch Learner)
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.metrics import accuracy
from torch import nn

from memcallbacks.tracking.tracker import Tracker

COLUMNS = ["cpu_used_mib", "cpu_peaked_mib", "peak_mib"]
HEADINGS = ["epoch", "train_loss", "valid_loss", "accuracy", *COLUMNS, "time"]
AN_EPOCH = ["train"] * 3 + ["val"] * 2


def loaders(shape=(8,), batch_size=4):
    """Three training batches and two for validation."""
    torch.manual_seed(0)
    train, valid = (
        list(
            zip(torch.randn(count * batch_size, *shape), torch.randint(2, (count * batch_size,)), strict=True)
        )
        for count in (3, 2)
    )
    return DataLoaders.from_dsets(train, valid, bs=batch_size, num_workers=0, shuffle=False, device="cpu")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 2))


def body_and_head(model):
    return [list(model[:-1].parameters()), list(model[-1].parameters())]


def learner(*cbs, **options):
    options = {"loss_func": nn.CrossEntropyLoss(), "metrics": accuracy, "splitter": body_and_head, **options}
    return Learner(loaders(), network(), cbs=list(cbs), **options)


class At(Callback):
    """Calls `action(learn)` on the nth time that an event fires."""

    def __init__(self, event, action, nth=1, order=0):
        self.when, self.action, self.countdown, self.order = event, action, nth, order

    def __call__(self, event):
        if event == self.when:
            self.countdown -= 1
            if self.countdown == 0:
                self.action(self.learn)


def raising(error):
    def action(*_):
        raise error

    return action


def table(learn):
    """The last fit's rows, by heading."""
    names = learn.recorder.metric_names[1:-1]
    return [dict(zip(names, row, strict=True)) for row in learn.recorder.values]


def stages(callback):
    return list(callback.results.steps()["stage"])


def assert_nothing_is_left(learn):
    assert not Tracker.running
    assert not torch._C._autograd._profiler_enabled()
    assert sys.getprofile() is None
    assert not {"_with_events", "_call_one"} & set(vars(learn))
