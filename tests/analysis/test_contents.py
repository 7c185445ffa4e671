"""What the memory is made of: live tensors, categories and modules."""

import lightning as L
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models import resnet18

import memcallbacks
from benchmarks import workloads
from memcallbacks import MemoryTracker, MemoryTrackerCallback
from tests.jobs import cross_entropy, nbytes, saved_bytes, small_net, state_bytes, train_step
from tests.trainers import QUIET

pytestmark = pytest.mark.usefixtures("engine")


def sizes(run, at="peak", **filters):
    return run.breakdown(at, **filters).set_index("category").size_bytes


def end_of_forward(run, step):
    ops = run.ops(step=step)
    return int(ops.op_index[ops.phase == "forward"].max())


def assert_sums_hold(run, step):
    """The rows that have a name never exceed the level, and `other` stays as small as it began."""
    levels, ops = run.steps().set_index("step").loc[step], run.ops(step=step, categories=True)
    moments = {"start": levels.start_bytes, "peak": levels.peak_bytes, "end": levels.allocated_bytes}
    moments[len(ops) // 2] = ops.allocated_bytes[len(ops) // 2]
    for at, level in moments.items():
        tensors = run.tensors(at, step=step)
        assert tensors.size_bytes.sum() == sizes(run, at, step=step).sum() == level
        assert (tensors.category == "other").sum() <= 1
    assert list(ops.filter(like="live_").sum(axis=1)) == list(ops.allocated_bytes)
    assert ops.live_other_bytes.max() == sizes(run, "start", step=step)["other"]


def in_a_loop(model, images, labels):
    optimizer = torch.optim.Adam(model.parameters())
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(2):
            with tracker.step():
                cross_entropy(model, images, labels).backward()
                optimizer.step()
                optimizer.zero_grad()
    return tracker.results, optimizer, ""


def under_lightning(model, images, labels):
    class Classifier(L.LightningModule):
        def training_step(self, batch):
            with memcallbacks.region("forward"):
                return cross_entropy(self.net, *batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, memory = Classifier(), MemoryTrackerCallback(verbose=False)
    module.net = model
    trainer = L.Trainer(callbacks=[memory], max_epochs=1, logger=False, **QUIET)
    trainer.fit(module, torch.utils.data.DataLoader([(images, labels)] * 2, batch_size=None))
    assert list(memory.results.regions().step) == [0, 1]
    return memory.results, trainer.optimizers[0], "net."


@pytest.mark.parametrize("train", [in_a_loop, under_lightning])
def test_resnet18_with_adam_is_accounted_for(train):
    with MemoryTracker(trace="none") as empty:
        pass
    unrelated = empty.results.steps().start_bytes[0]  # what other tests left in this process
    model, images, labels = resnet18(num_classes=10), torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
    run, optimizer, prefix = train(model, images, labels)
    saved = saved_bytes(model, cross_entropy, images, labels)

    at_peak = sizes(run, step=1)
    assert at_peak["parameter"] == nbytes(model.parameters())
    assert at_peak["buffer"] == nbytes(model.buffers())
    assert at_peak["optimizer"] == state_bytes(optimizer)
    assert at_peak["input"] == nbytes([images, labels])
    assert at_peak["other"] - unrelated < 0.01 * at_peak.sum()
    assert sizes(run, end_of_forward(run, 1), step=1)["activation"] == pytest.approx(saved, rel=0.01)
    assert_sums_hold(run, 0)
    assert_sums_hold(run, 1)

    ops = run.ops(step=1)
    updating = run.tensors(int(ops.op_index[ops.op == "aten::addcdiv_"].min()), step=1).set_index("tensor")
    for suffix, category in (("", "parameter"), (".grad", "gradient"), (".exp_avg", "optimizer")):
        row = updating.loc[f"{prefix}layer1.0.conv1.weight{suffix}"]
        assert (row.category, row.tensor_shape, row["dtype"]) == (category, (64, 64, 3, 3), "float32")
        assert (row.size_bytes, row.module) == (64 * 64 * 9 * 4, f"{prefix}layer1.0.conv1")

    modules = run.modules(step=1).set_index("module")
    layer2 = modules.loc[f"{prefix}layer2"]
    assert layer2.parameter_bytes == layer2.gradient_bytes == nbytes(model.layer2.parameters())
    assert layer2.self_parameter_bytes == 0
    assert (
        modules.activation_bytes[""] == modules.self_activation_bytes.sum() == pytest.approx(saved, rel=0.01)
    )
    assert modules.activation_bytes[f"{prefix}conv1"] == 8 * 64 * 32 * 32 * 4
    assert modules.peak_bytes[""] == at_peak.sum()
    assert modules.forward_peak_bytes[""] == ops.peak_bytes[ops.phase == "forward"].max()
    assert list(run.modules(depth=0).module) == [""]


def test_a_tensor_that_only_autograd_holds_has_its_shape_birth_and_end():
    model = small_net()
    with MemoryTracker(model) as tracker:
        model(torch.randn(16, 64)).sum().backward()
    run = tracker.results
    ops, alive = run.ops().set_index("op_index"), run.tensors(end_of_forward(run, 0))
    relu = alive[alive.op == "aten::relu"].iloc[0]
    assert (relu.category, relu.tensor_shape, relu.size_bytes) == ("activation", (16, 64), 16 * 64 * 4)
    assert ops.label[relu.born_op] == "1.forward.relu_1"
    assert (ops.module[relu.freed_op], ops.phase[relu.freed_op]) == ("1", "backward")


@pytest.mark.parametrize("with_graph", [True, False])
def test_without_backward_only_a_graph_makes_activations(with_graph):
    model, inputs = (
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()),
        torch.ones(8, 64),
    )
    with MemoryTracker(model) as tracker, torch.set_grad_enabled(with_graph):
        output = model(inputs)
    assert sizes(tracker.results, "end")["activation"] == with_graph * 2 * nbytes([output])


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, inputs):
        return self.linear(self.linear(inputs).relu_())


def tied():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    model[2].weight = model[0].weight
    return model


def mean(model, inputs):
    return model(inputs).float().sin().mean()


def under_autocast(model, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return mean(model, inputs)


def with_penalty(model, inputs):
    (slope,) = torch.autograd.grad(mean(model, inputs), model[0].weight, create_graph=True)
    return slope.square().sum()


def channels_last():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3))
    return model.to(memory_format=torch.channels_last)


def gpt():
    workload = workloads.build("gpt")
    return workload.model, workload.batch[0][:2, :32].clone(), workload.loss, {}


def flat():
    return torch.randn(128, 32)


CASES = {
    "autocast": lambda: (Twice(), flat(), under_autocast, {}),
    "tied weights": lambda: (tied(), flat(), mean, {}),
    "called twice, in place": lambda: (Twice(), flat(), mean, {}),
    "channels last": lambda: (channels_last(), torch.randn(4, 3, 16, 16), mean, {}),
    "double backward": lambda: (tied(), flat(), with_penalty, {}),
    "fused": lambda: (tied(), flat(), mean, {"fused": True}),
    "foreach": lambda: (tied(), flat(), mean, {"foreach": True}),
    "gpt2": gpt,
}


def check_job(model, inputs, loss, optimizer, compare_saved=True):
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(2):
            with tracker.step():
                optimizer.zero_grad()
                loss(model, inputs).backward()
                optimizer.step()
    run = tracker.results
    assert_sums_hold(run, 1)
    at_end = sizes(run, "end", step=1)
    assert at_end["parameter"] == nbytes(model.parameters()) == run.modules(step=1).parameter_bytes[0]
    assert at_end["optimizer"] == state_bytes(optimizer)
    assert at_end["gradient"] == nbytes(p.grad for p in model.parameters() if p.grad is not None)
    assert at_end["activation"] == at_end["workspace"] == at_end["temporary"] == 0
    if compare_saved:
        activations = sizes(run, end_of_forward(run, 1), step=1)["activation"]
        assert activations == pytest.approx(saved_bytes(model, loss, inputs), rel=0.01, abs=64)


@pytest.mark.parametrize("case", CASES)
def test_the_sums_hold(case):
    model, inputs, loss, options = CASES[case]()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    check_job(model, inputs, loss, optimizer, compare_saved=case != "double backward")


LAYERS = [
    lambda: nn.Linear(16, 16),
    lambda: nn.Linear(16, 16, bias=False).requires_grad_(False),
    lambda: nn.BatchNorm1d(16),
    lambda: nn.LayerNorm(16),
    lambda: nn.Dropout(0.5),
    lambda: nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True)),
    nn.GELU,
    nn.Flatten,
]


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(LAYERS), max_size=6), st.integers(2, 200))
def test_the_sums_hold_on_random_networks(layers, batch):
    model = nn.Sequential(nn.Linear(16, 16), *(make() for make in layers))
    check_job(model, torch.randn(batch, 16), mean, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))


def test_a_sparse_gradient_counts_its_indices_and_values():
    model, tokens = nn.Embedding(1000, 16, sparse=True), torch.arange(10)
    with MemoryTracker(model) as tracker:
        model(tokens).sin().sum().backward()
    gradient = model.weight.grad
    assert sizes(tracker.results, "end")["gradient"] == nbytes([gradient._indices(), gradient._values()])
    assert_sums_hold(tracker.results, 0)


def test_live_tensors_needs_no_tracker_and_counts_views_once():
    model = small_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer)
    before = memcallbacks.live_tensors(model, optimizer)
    data = torch.ones(123, 1001)
    views = [data[0], data.t()]
    after = memcallbacks.live_tensors(model, optimizer, device="cpu")
    assert after.size_bytes.sum() - before.size_bytes.sum() == nbytes([data, *views])
    by_category = after.groupby("category").size_bytes.sum()
    assert by_category["parameter"] == by_category["gradient"] == nbytes(model.parameters())
    assert by_category["optimizer"] == state_bytes(optimizer)
    assert memcallbacks.live_tensors().tensor.str.endswith("3.weight.exp_avg").any()
