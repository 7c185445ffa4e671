"""`recompute` and its modules where backward has no Python frames, as on a GPU."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memcallbacks.capture.profiler.recordings import DetailedRecording
from memcallbacks.capture.tensors.models import Names
from memcallbacks.events.calls import place_calls
from memcallbacks.events.model import Kind, Span

MAIN, BACKWARD = 1, 2


def spans_of(*nodes, thread=MAIN, start=0):
    """Each node is (kind, name, sequence, *children)."""
    spans = []
    for kind, name, sequence, *children in nodes:
        inner = spans_of(*children, thread=thread, start=start + 10)
        end = max((span.end for span in inner), default=start) + 10
        spans += [Span(start, end, thread, kind, name, sequence), *inner]
        start = end + 10
    return spans


def op(name, sequence=-1):
    return Kind.OP, f"aten::{name}", sequence


def module(name, *children):
    return Kind.MODULE, name, -1, *children


def in_backward(forward, backward):
    spans = spans_of(*forward) + spans_of(*backward, thread=BACKWARD, start=1000)
    calls = place_calls(spans, [])[0]
    return [(call.op[6:], call.phase, call.place.module) for call in calls if call.start >= 1000]


# Two blocks with the same ops: only their places tell which one is repeated.
FORWARD = [
    module("a", op("mm", 0)),
    module("b", op("sin", 1)),
    module("c", op("mm", 2)),
    module("d", op("sin", 3)),
]


def test_ops_that_repeat_the_first_pass_inside_a_node():
    backward = [
        (Kind.NODE, "SinBackward0", 3, op("empty"), op("mm", 0), op("detach", 1), op("sin", 1), op("cos")),
        (Kind.NODE, "SinBackward0", 1, op("mm", 2), op("sin", 3), op("cos")),
    ]
    assert [call for call in in_backward(FORWARD, backward) if call[0] != "detach"] == [
        ("empty", "backward", "d"),
        *[("mm", "recompute", "c"), ("sin", "recompute", "d"), ("cos", "backward", "d")],
        *[("mm", "recompute", "a"), ("sin", "recompute", "b"), ("cos", "backward", "b")],
    ]


def test_a_reentrant_node_and_the_nodes_inside_it():
    forward = [(Kind.FUNCTION, "CheckpointFunction", 0, module("a", op("mm")), module("b", op("sin")))]
    inner = [(Kind.NODE, "SinBackward0", 1, op("cos")), (Kind.NODE, "MmBackward0", 0, op("mm"))]
    assert in_backward(forward, [(Kind.NODE, "AnyName", 0, op("mm", 0), op("sin", 1), *inner)]) == [
        *[("mm", "recompute", "a"), ("sin", "recompute", "b")],
        *[("cos", "backward", "b"), ("mm", "backward", "a")],
    ]


@pytest.mark.parametrize(
    "ops",
    [[op("mm", 0)], [op("t", 0), op("mm", 1), op("zeros")]],
    ids=["it repeats the first pass", "it ends with an op that records nothing"],
)
def test_a_node_of_a_double_backward_is_no_recomputation(ops):
    assert {phase for _, phase, _ in in_backward(FORWARD, [(Kind.NODE, "MmBackward0", 2, *ops)])} == {
        "backward"
    }


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(8, 2, 16)
        self.out = nn.Linear(8, 8)

    def forward(self, x):
        return self.out(torch.tanh(x + self.attention(x) * torch.ones(8)))


def recorded(step):
    """The ops of a real step: as the CPU reports them, and with no frames inside nodes."""
    torch.manual_seed(0)
    model = nn.Sequential(Residual(), Residual())
    step(
        model, torch.randn(4, 2, 8, requires_grad=True)
    )  # a first call imports much, which is slow to record
    recording = DetailedRecording()
    step(model, torch.randn(4, 2, 8, requires_grad=True))
    recording.close()
    spans = recording.read(Names({id(each): name for name, each in model.named_modules()})).spans
    nodes = [span for span in spans if span.kind is Kind.NODE]
    frameless = []
    for span in spans:
        if not any(node.start <= span.start and span.end <= node.end for node in nodes):
            frameless.append(span)
        elif span.kind in (Kind.OP, Kind.NODE, Kind.FUNCTION):
            frameless.append(span._replace(thread=span.thread + 1))
    return [
        [call for call in place_calls(each, [])[0] if call.op != "aten::detach"]
        for each in (spans, frameless)
    ]


@pytest.mark.parametrize("reentrant", [True, False])
def test_real_checkpoints_repeat_the_modules_of_the_first_pass(reentrant):
    def step(model, x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        x.sum().backward()

    def of(calls, phase, block):
        inside = (call for call in calls if str(call.place.module).startswith(f"{block}."))
        return [
            (call.op, call.place.module)
            for call in inside
            if call.phase == phase and call.op != "aten::empty"
        ]

    for calls in recorded(step):
        for block in (0, 1):
            assert len(of(calls, "forward", block)) > 20
            again = [each for each in of(calls, "recompute", block) if each in of(calls, "forward", block)]
            assert again == of(calls, "forward", block)
        assert [call.place.module for call in calls if call.op == "aten::tanh"] == ["0", "1", "1", "0"]
        assert [call.place.module for call in calls if call.op == "aten::tanh_backward"] == ["1", "0"]


def test_a_checkpointed_function_that_is_no_module_keeps_its_owner():
    def step(model, x):
        checkpoint(lambda x: model[0].out(x.sin()), x, use_reentrant=False).sum().backward()

    for calls in recorded(step):
        assert [(call.phase, call.place.module) for call in calls if call.op == "aten::sin"][1] == (
            "recompute",
            None,
        )


def test_a_real_gradient_penalty_has_no_recomputation():
    def step(model, x):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        gradient.square().sum().backward()

    for calls in recorded(step):
        assert any(call.records_graph and call.place.node for call in calls)
        assert "recompute" not in {call.phase for call in calls}
