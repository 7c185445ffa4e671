"""The steps, stages, epochs and names that are found in loops as people write them."""

import copy
import io
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from memcallbacks import MemcallbacksWarning
from memcallbacks.launch import plain_loop
from memcallbacks.options import Options
from memcallbacks.tracking.tracker import Tracker
from tests.jobs import counted_peaks, nbytes, small_net, state_bytes

BATCH = torch.ones(8, 64)


@pytest.fixture(autouse=True)
def no_trainer_is_imported(monkeypatch):
    monkeypatch.setattr(plain_loop, "FRAMEWORKS", {})
    monkeypatch.delitem(sys.modules, "memcallbacks.loop", raising=False)


@contextmanager
def followed():
    tracker = Tracker(Options(verbose=False))
    loop = plain_loop.PlainLoop(lambda: tracker, ".")
    try:
        yield tracker
    finally:
        loop.close()


def stages(tracker):
    """A letter for each step, with a space between epochs."""
    epochs = tracker.results.steps().groupby("epoch").stage
    return " ".join("".join(stage[0] for stage in names) for _, names in epochs)


def loader(count):
    return DataLoader([BATCH] * count, batch_size=None)


def trained():
    model = small_net()
    return model, torch.optim.Adam(model.parameters())


def epochs_with_validation():
    model, optimizer = trained()
    training, validation = loader(3), loader(2)
    for _ in range(2):
        model.train()
        for batch in training:
            optimizer.zero_grad()
            nn.MSELoss()(model(nn.Dropout()(batch)), torch.ones(8, 4)).backward()
            optimizer.step()
        model.eval()
        for batch in validation:  # it forgets no_grad
            model(batch)


def one_body_for_both_stages():
    (model, optimizer), teacher = trained(), small_net().eval()
    loaders = {True: loader(3), False: loader(2)}
    for is_training in [True, False] * 2:
        model.train(is_training)
        for batch in loaders[is_training]:
            with torch.no_grad():
                target = teacher(batch)
            with torch.set_grad_enabled(is_training):
                loss = (model(batch) - target).sum()
            if is_training:
                loss.backward()
                optimizer.step()


def accumulation():
    model, optimizer = trained()
    for index in range(7):
        model(BATCH).sum().backward()
        if index % 3 == 2:
            optimizer.step()


def validation_within_a_window():
    model, _optimizer = trained()
    for _ in range(2):
        model.train()(BATCH).sum().backward()
        with torch.no_grad():
            for _ in range(2):
                model.eval()(BATCH)


def gan():
    generator, critic = nn.Linear(64, 64), nn.Linear(64, 1)
    of_generator, of_critic = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    for _ in range(3):
        critic(BATCH).sum().backward()
        with torch.no_grad():
            fake = generator(BATCH)
        critic(fake).sum().backward()
        of_critic.step()
        critic(generator(BATCH)).sum().backward()
        of_generator.step()


def recurrent_cell():
    cell = nn.GRUCell(64, 64)
    optimizer = torch.optim.SGD(cell.parameters())
    for _ in range(3):
        state = BATCH
        for _ in range(5):
            state = cell(BATCH, state)
        state.sum().backward()
        optimizer.step()


def written_out():
    model, optimizer = trained()
    model(BATCH).sum().backward()
    optimizer.step()
    model(BATCH).sum().backward()
    optimizer.step()


def left_in_evaluation_mode():
    model, optimizer = trained()
    model.eval()
    for _ in range(3):
        model(BATCH).sum().backward()
        optimizer.step()


def recomputed():
    model, optimizer = trained()
    for _ in range(3):
        sum(checkpoint(model, view, use_reentrant=False).sum() for view in (BATCH, BATCH)).backward()
        optimizer.step()


def transformed_samples():
    (model, optimizer), transform = trained(), nn.Dropout()
    for _ in range(3):
        model(torch.stack([transform(sample) for sample in BATCH])).sum().backward()
        optimizer.step()


def forward_called_by_name():
    model, optimizer = trained()
    for _ in range(3):
        model.forward(BATCH).sum().backward()
        optimizer.step()


def no_module():
    weight = torch.ones(64, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for _ in range(2):
        for batch in [BATCH] * 2:
            (batch @ weight).sum().backward()
            optimizer.step()


def updates_by_hand():
    model = small_net()
    for _ in range(3):
        model(BATCH).sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad


def neither_module_nor_optimizer():
    weight = torch.ones(64, 4, requires_grad=True)
    for _ in range(3):
        (BATCH @ weight).sum().backward()


def inference():
    model = small_net().eval()
    for _ in range(4):
        model(BATCH)


def features_first():
    frozen, (model, optimizer) = nn.Linear(64, 64), trained()
    with torch.no_grad():
        features = [frozen(BATCH) for _ in range(4)]
    for batch in features[:2]:
        model(batch).sum().backward()
        optimizer.step()


LOOPS = {
    epochs_with_validation: "tttvv tttvv",
    one_body_for_both_stages: "tttvv tttvv",
    accumulation: "ttttttt",
    validation_within_a_window: "tvvtvv",
    gan: "ttt",
    recurrent_cell: "ttt",
    written_out: "tt",
    left_in_evaluation_mode: "ttt",
    recomputed: "ttt",
    transformed_samples: "ttt",
    forward_called_by_name: "ttt",
    no_module: "tttt",
    updates_by_hand: "ttt",
    neither_module_nor_optimizer: "ttt",
    inference: "vvvv",
    features_first: "vvvtt",  # the first call might have been a teacher's
}


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_a_step_is_one_turn_of_the_loop(loop):
    with followed() as tracker:
        loop()
    assert stages(tracker) == LOOPS[loop]
    assert tracker.training_steps == LOOPS[loop].count("t")


class Workload:
    def __init__(self):
        self.model, self.optimizer = trained()

    def step(self):
        self.model(torch.ones(512, 64)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def test_peaks_and_names_are_right(engine):
    expected = counted_peaks(Workload, 4)
    with followed() as tracker:
        workload = Workload()
        for _ in range(4):
            workload.step()
    run = tracker.results
    assert list(run.steps().peak_bytes) == expected
    assert set(run.steps().batch_shape) == {(512, 64)}
    sizes = run.breakdown("end", step=2).set_index("category").size_bytes
    assert sizes["parameter"] == sizes["gradient"] == nbytes(workload.model.parameters())
    assert sizes["optimizer"] == state_bytes(workload.optimizer)


@pytest.mark.parametrize(
    ("loop", "names"), [(forward_called_by_name, {"0", "3"}), (gan, {"Linear", "Linear_2"})]
)
def test_modules_have_their_names_from_the_first_step(loop, names):
    with followed() as tracker:
        loop()
    assert set(tracker.results.ops(step=0).query("op == 'aten::linear'").module) == names


def test_a_batch_in_keywords_has_its_shape():
    with followed() as tracker:
        nn.Bilinear(64, 3, 1)(input1=BATCH, input2=torch.ones(8, 3)).sum().backward()
    assert list(tracker.results.steps().batch_shape) == [(8, 64)]


@pytest.mark.parametrize("reason", ["trainer", "ranks"])
def test_a_lone_call_begins_no_run_if_more_may_follow(monkeypatch, reason):
    if reason == "trainer":
        monkeypatch.setattr(plain_loop, "FRAMEWORKS", {"torch": None})
    else:
        monkeypatch.setenv("WORLD_SIZE", "2")
    with followed() as tracker:
        small_net()(BATCH)
        assert tracker.results.path is None
        accumulation()
    assert stages(tracker) == "ttttttt"


class Net(nn.Sequential):
    """Older torch compiles none of its own modules in place."""

    def forward(self, batch):
        return self[1](self[0](batch))


def weights_and_graphs(compile):
    torch._dynamo.reset()
    model = Net(*small_net()[:2])
    optimizer = torch.optim.Adam(model.parameters())
    model[0].register_forward_hook(lambda *_: None)  # the compiler then reads all of a module's call
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    def step(batch):
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        return loss

    if compile == "model":
        model = torch.compile(model, backend=backend, fullgraph=True)
    elif compile == "in place":
        model.compile(backend=backend)
    elif compile == "step":
        step = torch.compile(step, backend=backend)
    for batch in loader(4):
        step(batch)
    return [parameter.tolist() for parameter in model.parameters()], graphs


@pytest.mark.parametrize("compile", [None, "model", "in place", "step"])
def test_training_and_the_compilers_graphs_are_the_same(compile):
    expected = weights_and_graphs(compile)
    with followed() as tracker:
        assert weights_and_graphs(compile) == expected
    assert bool(expected[1]) == bool(compile)
    assert stages(tracker) == "tttt"


def test_a_model_is_copied_saved_and_scripted_as_without_us():
    def uses(model):
        torch.save(copy.deepcopy(model), file := io.BytesIO())
        graphs = [str(torch.fx.symbolic_trace(model).graph), str(torch.export.export(model, (BATCH,)).graph)]
        return b"memcallbacks" in file.getvalue(), graphs, torch.jit.script(model.eval())(BATCH).tolist()

    expected = uses(small_net())
    with followed():
        written_out()
        assert uses(small_net()) == expected


def test_a_fault_of_ours_warns_once_and_leaves_torch_as_it_was(monkeypatch):
    def patched():
        return vars(nn.Module)["_compiled_call_impl"], torch.optim.Optimizer.__init__

    before = patched()
    monkeypatch.setattr(plain_loop.PlainLoop, "backward_begins", lambda self: 1 / 0)
    with pytest.warns(MemcallbacksWarning, match="ZeroDivisionError") as caught, followed():
        accumulation()
        assert patched() == before
    assert len(caught) == 1
