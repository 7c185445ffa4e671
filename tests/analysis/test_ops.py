"""Op rows: their bytes, phases, modules and lines."""

import inspect

import pandas as pd
import pytest
import torch
from torch import nn
from torchvision.models import resnet34

from memcallbacks import MemoryTracker
from tests.jobs import small_net, train_step
from tests.support import MIB

pytestmark = pytest.mark.usefixtures("engine")


def line_of(text):
    lines = inspect.getsource(inspect.getmodule(line_of) or line_of).splitlines()
    return f"{__file__}:{next(n for n, line in enumerate(lines, 1) if line.endswith('# ' + text))}"


@pytest.fixture(scope="module")
def resnet(tmp_path_factory, engine):
    """An eighth of the batch of 32, so an eighth of the bytes."""
    model, images = resnet34(), torch.randn(4, 3, 224, 224)
    with MemoryTracker(model, dirpath=tmp_path_factory.mktemp("resnet")) as tracker:
        model(images).sum().backward()
    return tracker.results


def test_resnet34_leaves_what_its_shapes_say(resnet):
    left = resnet.ops().set_index("label").alloc_bytes * 8 / MIB
    assert left["bn1.forward.batch_norm_1"] == pytest.approx(98.0, abs=0.01)
    assert left["maxpool.forward.max_pool2d_1"] == 73.5
    assert list(left.filter(regex=r"^layer1\..*forward\.conv2d")) == [24.5] * 6


def test_a_backward_op_belongs_to_the_module_that_made_its_node(resnet):
    ops = resnet.ops()
    pool = ops[ops.op == "aten::max_pool2d_with_indices_backward"]
    assert pool[["module", "phase"]].values.tolist() == [["maxpool", "backward"]]
    forward, backward = (
        list(ops.module[ops.op == op]) for op in ("aten::conv2d", "aten::convolution_backward")
    )
    assert backward == forward[::-1]


def test_op_levels_chain_from_the_steps_start_to_its_end(resnet):
    ops, step = resnet.ops(), resnet.steps().iloc[0]
    assert list(step.start_bytes + ops.delta_bytes.cumsum()) == list(ops.allocated_bytes)
    assert ops.allocated_bytes.iloc[-1] == step.allocated_bytes
    assert ops.peak_bytes.max() == step.peak_bytes == resnet.peak().peak_bytes
    assert ops.label.is_unique


def test_top_ops_ranks_by_the_column_asked_for(resnet):
    assert list(resnet.top_ops().alloc_bytes) == sorted(resnet.ops().alloc_bytes, reverse=True)[:20]
    assert resnet.top_ops(1, by="workspace_bytes").workspace_bytes[0] == resnet.ops().workspace_bytes.max()
    kept = resnet.top_ops(3, category="activation")
    assert list(kept.module) == ["bn1", "conv1", "maxpool"]


def test_byte_columns_are_nullable_integers_and_shadow_nothing(resnet):
    for name in ("steps", "epochs", "ops", "top_ops", "modules", "tensors", "breakdown", "regions"):
        table = getattr(resnet, name)(global_rank=0, device="cpu")
        assert {"global_rank", "device"} <= set(table)
        assert not set(table) & set(dir(pd.DataFrame))
        assert {str(table[column].dtype) for column in table if column.endswith("_bytes")} == {"Int64"}, name


@torch.library.custom_op("memcallbacks_tests::scratch", mutates_args=())
def scratch(older: torch.Tensor) -> torch.Tensor:
    for size in (3000, 5000):
        torch.empty(size, dtype=torch.uint8)
    return torch.empty(700, dtype=torch.uint8)


def test_a_custom_op_owns_what_it_calls_and_its_workspace_is_the_most_held_at_once():
    older = torch.ones(1)
    scratch(older)
    with MemoryTracker() as tracker:
        kept = scratch(older)
        del kept
    ops, start = tracker.results.ops(), tracker.results.steps().start_bytes[0]
    assert list(ops.op) == ["memcallbacks_tests::scratch", "(free)"]
    assert ops[["alloc_bytes", "workspace_bytes", "freed_bytes"]].values.tolist() == [
        [700, 5000, 0],
        [0, 0, 700],
    ]
    assert ops.peak_bytes[0] == start + 5000


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.repeat(1, 1)

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(0)  # custom backward


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, inputs):
        hidden = self.linear(inputs)  # linear
        hidden = hidden * inputs  # first product
        hidden = hidden + inputs  # sum
        hidden = hidden * hidden  # second product
        return Double.apply(hidden)


def test_each_op_has_the_line_that_wrote_it_in_both_directions():
    model, inputs = nn.Sequential(Residual()), torch.randn(4, 8)
    with MemoryTracker(model) as tracker:
        model(inputs).sum().backward()
    ops = tracker.results.ops().set_index("label")
    assert (
        ops.source["0.linear.forward.linear_1"] == ops.source["0.linear.backward.mm_1"] == line_of("linear")
    )
    assert ops.source["0.forward.mul_1"] == line_of("first product")
    assert ops.source["0.forward.add_1"] == line_of("sum")
    assert ops.source["0.forward.mul_2"] == ops.source["0.backward.mul_1"] == line_of("second product")
    assert ops.source["0.backward.flip_1"] == line_of("custom backward")


def test_frees_between_calls_share_a_row_with_the_line_of_the_last_call():
    def step():
        values = [torch.ones(100), torch.ones(200)]
        values = torch.ones(300)  # replaces two
        return values.sum()

    with MemoryTracker() as tracker:
        step()
    frees = tracker.results.ops().query("op == '(free)'")
    assert (frees.freed_bytes.iloc[0], frees.source.iloc[0]) == (4 * 300, line_of("replaces two"))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS])
def test_phases_follow_the_work_even_inside_a_closure(kind):
    model = small_net()
    optimizer = kind(model.parameters(), **({"max_iter": 2} if kind is torch.optim.LBFGS else {}))

    def closure():
        optimizer.zero_grad()
        loss = model(torch.randn(16, 64)).logsumexp((0, 1))
        loss.backward()
        return loss

    with MemoryTracker(model, optimizer) as tracker:
        optimizer.step(closure)
    phases = tracker.results.ops().groupby("op").phase.agg(set)
    assert phases["aten::randn"] == {"other"}
    assert phases["aten::linear"] == phases["aten::logsumexp"] == {"forward"}
    assert phases["aten::threshold_backward"] == {"backward"}
    assert phases["aten::addcdiv_" if kind is torch.optim.AdamW else "aten::dot"] == {"optimizer"}


def test_several_models_are_prefixed_with_their_class_names():
    first, second, third = Residual(), Residual(), nn.Linear(8, 1)
    with MemoryTracker([first, second, third]) as tracker:
        third(second(first(torch.ones(1, 8))))
    ops = tracker.results.ops()
    assert list(ops.module[ops.op == "aten::linear"]) == ["Residual.linear", "Residual_2.linear", "Linear"]


def test_a_model_and_an_optimizer_that_were_not_handed_over_are_found():
    model = small_net()
    optimizer = torch.optim.Adam(model.parameters())
    with MemoryTracker() as tracker:
        train_step(model, optimizer)
    assert {"0.weight", "3.bias.grad", "0.weight.exp_avg"} <= set(tracker.results.tensors("end").tensor)
    assert "3.forward.linear_1" in set(tracker.results.ops().label)


def test_top_ops_of_an_epoch_takes_each_labels_highest():
    model = small_net()
    with MemoryTracker(model, trace="all") as tracker:
        for batches in ((8, 32, 16), (4,)):
            with tracker.epoch():
                for batch in batches:
                    with tracker.step():
                        model(torch.randn(batch, 64))
    for epoch, (step, batch) in enumerate([(1, 32), (3, 4)]):
        top = tracker.results.top_ops(epoch=epoch).set_index("label")
        assert top.loc["0.forward.linear_1", ["step", "alloc_bytes"]].tolist() == [step, batch * 64 * 4]
        assert top.index.is_unique


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda run: run.ops(step=3), r"Step 3 was not traced. Traced steps: 0-1, 4\..*trace=\[3\]"),
        (lambda run: run.tensors(step=99), "Step 99 was not traced"),
        (lambda run: run.top_ops(epoch=2), "Epoch 2 was not traced"),
        (lambda run: run.top_ops(by="size"), "by='size'.*alloc_bytes"),
        (lambda run: run.top_ops(category="weights"), "'weights'.*parameter"),
        (lambda run: run.top_ops(-1), "n=-1"),
        (lambda run: run.tensors("middle"), "'middle'.*'peak'"),
        (lambda run: run.tensors(10_000), "at=10000 is past the end"),
        (lambda run: run.modules(depth=-1), "depth=-1"),
        (lambda run: run.steps(device="cuda:1"), "'cuda:1' is not in this run. It has cpu"),
        (lambda run: run.steps(global_rank=2), "global_rank=2 is not in this run"),
    ],
)
def test_a_question_that_the_run_cannot_answer_says_why(ask, words):
    with MemoryTracker(trace=[0, 1, 4]) as tracker:
        for step in range(5):
            with tracker.step():
                torch.ones(4 + step)
    with pytest.raises(ValueError, match=words):
        ask(tracker.results)


def test_a_tracker_that_has_not_run_has_empty_results():
    run = MemoryTracker().results
    assert run.steps().empty and run.epochs().empty and run.ops().empty and run.regions().empty
    assert run.path is None
    assert "unknown" in str(run.peak())
