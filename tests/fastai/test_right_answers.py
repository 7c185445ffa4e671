import lightning.pytorch as pl
import pytest
import torch
from fastai.optimizer import Adam, OptimWrapper
from fastai.vision.learner import vision_learner
from torch import nn
from torch.nn import functional as F
from torchvision.models import resnet18

import memcallbacks
from memcallbacks.fastai import MemoryTrackerCallback
from tests.fastai.learners import At, learner, loaders, network
from tests.support import MIB


def size_of(tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(storages.values())


def saved_for_backward(model, images, labels):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or len(saved), print):
        F.cross_entropy(model.train()(images), labels)
    others = [*model.parameters(), *model.buffers(), images, labels]
    return size_of(saved + others) - size_of(others)


def torch_adam(params, **options):
    return OptimWrapper(params, torch.optim.Adam, **options)


@pytest.mark.parametrize("opt_func", [Adam, torch_adam])
def test_resnet18(opt_func):
    dls = loaders((3, 64, 64), batch_size=8)
    already_there = memcallbacks.live_tensors()["size_bytes"].sum()  # the data, and other tests' leftovers
    learn = vision_learner(
        dls,
        resnet18,
        pretrained=False,
        n_out=2,
        loss_func=nn.CrossEntropyLoss(),
        opt_func=opt_func,
        cbs=MemoryTrackerCallback(trace=[1]),
    )
    learn.fit(1)
    run = learn.memory_tracker.results

    states = (learn.opt if opt_func is Adam else learn.opt.opt).state.values()
    state = size_of(value for each in states for value in each.values() if torch.is_tensor(value))
    parameters = size_of(learn.model.parameters())
    assert state >= 2 * parameters
    root = run.modules().set_index("module").loc[""]
    assert (root["parameter_bytes"], root["gradient_bytes"]) == (parameters, parameters)
    assert root["optimizer_bytes"] == state

    end_of_forward = int(run.ops().query("phase == 'forward'")["op_index"].max())
    sizes = run.breakdown(end_of_forward).set_index("category")["size_bytes"]
    assert (sizes["parameter"], sizes["optimizer"]) == (parameters, state)
    assert sizes["activation"] == pytest.approx(
        saved_for_backward(learn.model, *learn.dls.one_batch()), rel=0.01
    )

    other = run.breakdown().set_index("category")["size_bytes"]["other"]
    assert other - already_there < 0.01 * run.peak().peak_bytes


def test_a_region_inside_a_fit():
    def marked(_):
        with memcallbacks.region("scratch"):
            torch.ones(3 * MIB, dtype=torch.uint8)

    learn = learner(
        MemoryTrackerCallback(trace=[0]), At("after_pred", marked), At("after_pred", marked, nth=3)
    )
    learn.fit(1)
    regions = learn.memory_tracker.results.regions()
    assert list(regions["step"]) == [0, 2]
    assert list(regions["peak_bytes"] - regions["start_bytes"]) == [3 * MIB] * 2
    assert list(regions["delta_bytes"]) == [0, 0]


def test_the_same_forward_under_fastai_lightning_and_a_plain_loop():
    learn = learner(MemoryTrackerCallback())
    learn.fit(1)
    batches = list(learn.dls.train)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback = memcallbacks.MemoryTrackerCallback()
    trainer = pl.Trainer(callbacks=[callback], max_epochs=1, accelerator="cpu", logger=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))

    model = network()
    with memcallbacks.MemoryTracker(model) as tracker:
        for inputs, labels in batches:
            with tracker.step():
                F.cross_entropy(model(inputs), labels).backward()

    def forward(run):
        ops = run.ops(step=1).query("phase == 'forward' and op.str.startswith('aten::')")
        ops = list(zip(ops["op"], ops["alloc_bytes"], strict=True))
        # After the loss, each framework adds a little of its own: a clone, a division.
        return ops[: [op for op, _ in ops].index("aten::cross_entropy_loss") + 1]

    assert ("aten::linear", 4 * 16 * 4) in forward(tracker.results)
    assert forward(learn.memory_tracker.results) == forward(callback.results) == forward(tracker.results)
