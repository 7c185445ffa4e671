"""Each kind of leak in a real loop, and the healthy patterns that look like one."""

import gc
import random
import warnings
import weakref
from collections import deque
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pytest
import torch

from memcallbacks import MemcallbacksWarning, MemoryTracker
from tests.training import HIDDEN_BYTES, WIDTH, Net, alarms, found, line_of, train

KEPT = []


@pytest.fixture(autouse=True)
def nothing_kept():
    yield
    KEPT.clear()


def leak_of(each_step, steps=24, **options):
    with pytest.warns(MemcallbacksWarning, match="memory is leaking") as caught:
        run = train(each_step, steps, **options)
    assert len(caught) == 1
    assert len(alarms(run)) == 1
    return found(run, "leak")


def quietly(*arguments, **options):
    run = train(*arguments, **options)
    assert alarms(run) == []
    return run


def test_a_list_on_the_module_is_named_with_its_size_and_line():
    leak = leak_of(lambda model, loss, step: model.outputs.append(model.hidden), steps=12)
    assert (leak.holder, leak.size_bytes, leak.step, leak.device) == (
        "self.outputs",
        12 * HIDDEN_BYTES,
        0,
        "cpu",
    )
    assert "# the hidden layer" in line_of(leak.source)
    assert "gains one 256.0 KiB tensor a step" in leak.message
    assert "host memory is full in about" in leak.message


def test_the_warning_comes_once_and_during_training():
    warned_by = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(
            lambda model, loss, step: (model.outputs.append(model.hidden), warned_by.append(len(caught))), 80
        )
    assert (warned_by[20], warned_by[50], len(caught)) == (0, 1, 1)


def test_a_list_of_losses_is_found_by_its_graphs():
    leak = leak_of(lambda model, loss, step: KEPT.append(loss))
    assert leak.holder == "KEPT"
    assert "24 graphs" in leak.message
    assert "# the loss" in line_of(leak.source)
    assert ".item()" in leak.advice


def test_a_local_running_total_is_found_although_no_counter_moves():
    model, total = Net(), 0
    with pytest.warns(MemcallbacksWarning, match="`total`"), MemoryTracker(model) as tracker:
        for _ in range(24):
            with tracker.step():
                loss = model(torch.randn(8, WIDTH))
                loss.backward()
                total += loss  # the total
    assert tracker.results.steps()["allocated_bytes"][3:].nunique() == 1
    leak = found(tracker.results, "leak")
    assert leak.holder == "total"
    assert "# the total" in line_of(leak.source)


def test_a_moving_average_that_begins_late_is_found_when_the_fit_ends():
    def average(model, loss, step):
        if step >= 70:
            model.average = 0.1 * loss + 0.9 * getattr(model, "average", 0)

    leak = leak_of(average, 100)
    assert leak.holder == "self.average"
    assert abs(leak.step - 70) <= 3


def test_a_leak_that_begins_late_gets_a_trace_and_so_its_line():
    leak = leak_of(lambda model, loss, step: step >= 100 and model.outputs.append(model.hidden), 130)
    assert (leak.step, leak.size_bytes) == (100, 30 * HIDDEN_BYTES)
    assert "# the hidden layer" in line_of(leak.source)


def test_a_small_view_counts_as_its_whole_storage():
    leak = leak_of(lambda model, loss, step: model.outputs.append(model.hidden[0, :4]))
    assert leak.size_bytes == 24 * HIDDEN_BYTES
    assert "16 B view" in leak.message
    assert ".clone()" in leak.advice


def test_a_forward_hook_is_followed_into_its_closure():
    def watch(layer):
        saved = []

        def hook(module, inputs, output):
            saved.append(output.detach())

        layer.register_forward_hook(hook)

    model = Net()
    watch(model.first)
    leak = leak_of(None, model=model)
    assert (leak.holder, leak.size_bytes) == ("saved", 24 * HIDDEN_BYTES)
    assert "Remove the hook" in leak.advice


@dataclass(slots=True)
class Record:
    value: torch.Tensor


@lru_cache(maxsize=None)  # noqa: UP033
def cached(step):
    return torch.ones(WIDTH, WIDTH)


def concatenate(model, loss, step):
    model.bank = torch.cat([model.bank, model.hidden]) if step else model.hidden


@pytest.mark.parametrize(
    ("holder", "keep"),
    [
        (
            "self.logs['a']",
            lambda m, _, step: vars(m).setdefault("logs", {"a": []})["a"].append({"x": m.hidden}),
        ),
        ("self.by_name", lambda m, _, step: vars(m).setdefault("by_name", {}).update({f"s{step}": m.hidden})),
        ("self.outputs", lambda m, _, step: m.outputs.append(Record(m.hidden))),
        ("self.outputs", lambda m, _, step: m.outputs.append(m.hidden.numpy())),
        ("self.outputs", lambda m, _, step: m.outputs.append(np.ones(HIDDEN_BYTES, np.uint8))),
        ("self.bank", concatenate),
        ("cached", lambda m, _, step: cached(step)),
    ],
)
def test_other_holders(holder, keep):
    leak = leak_of(keep, 40)
    cached.cache_clear()
    assert (leak.holder, leak.size_bytes) == (holder, 40 * HIDDEN_BYTES)


class Node:
    def __init__(self, output):
        self.itself, self.output = self, output


def test_a_reference_cycle_is_named_and_not_collected():
    nodes = []
    gc.disable()
    try:
        leak = leak_of(lambda model, loss, step: nodes.append(weakref.ref(Node(model.hidden))))
        assert all(node() for node in nodes)
    finally:
        gc.enable()
    assert leak.holder == "Node.output"
    assert "reference cycle" in leak.message
    assert "# the hidden layer" in line_of(leak.source)


def validate(model, tracker, keep=lambda model, loss: model.hidden, grad=False):
    for _ in range(4):
        with tracker.step("val"), torch.set_grad_enabled(grad):
            model.outputs.append(keep(model, model(torch.randn(WIDTH, WIDTH))))


def test_a_leak_in_validation_only():
    leak = leak_of(None, 6, epochs=3, each_epoch=validate)
    assert leak.size_bytes == 12 * HIDDEN_BYTES
    assert "a validation step" in leak.message


def test_graphs_that_no_backward_frees_count_with_what_they_saved():
    leak = leak_of(
        None, 6, epochs=3, each_epoch=lambda *given: validate(*given, lambda model, loss: loss, True)
    )
    assert leak.size_bytes == pytest.approx(12 * 2 * HIDDEN_BYTES, rel=0.01)  # the input and the hidden layer


def test_growth_that_no_variable_holds_is_read_from_the_curve(monkeypatch, all_libraries):
    """No search looks into the standard library."""
    monkeypatch.setattr(random, "unsearched", [], raising=False)
    leak = found(train(lambda model, loss, step: random.unsearched.append(model.hidden), 40), "leak")
    assert leak.holder is None
    assert "256.0 KiB a step" in leak.message
    assert "aten::relu" in leak.message


@pytest.mark.parametrize("steps", [4, 27, 40])
def test_a_list_that_each_epoch_clears_is_an_accumulation(steps):
    run = quietly(
        lambda model, loss, step: model.outputs.append(model.hidden),
        steps,
        epochs=3,
        each_epoch=lambda model, tracker: model.outputs.clear(),
    )
    kept = found(run, "accumulation")
    assert (kept.holder, kept.size_bytes) == ("self.outputs", steps * HIDDEN_BYTES)


def test_outputs_gathered_in_one_last_evaluation_are_no_leak():
    def evaluate(model, tracker):
        validate(model, tracker), validate(model, tracker)

    assert (
        found(quietly(None, 6, epochs=1, each_epoch=evaluate), "accumulation").size_bytes == 8 * HIDDEN_BYTES
    )


def slide(model, loss, step):
    model.outputs.append(model.hidden)
    del model.outputs[:-20]


@pytest.mark.parametrize(
    "keep",
    [
        None,
        slide,
        lambda m, _, step: vars(m).setdefault("queue", deque(maxlen=100)).append(m.hidden),
        lambda m, _, step: step < 20 and m.outputs.append(m.hidden),
        lambda m, loss, step: m.outputs.extend([loss.item(), loss.detach()]),
        lambda m, _, step: m.outputs.append(m.first.weight.detach()[step]),
        lambda m, _, step: m.outputs.append(KEPT[step]),
    ],
    ids=[
        "plain",
        "sliding",
        "deque",
        "filled once",
        "numbers",
        "views of one storage",
        "a dataset's tensors",
    ],
)
def test_healthy_patterns_raise_no_alarm(keep):
    KEPT.extend(torch.ones(4096) for _ in range(48))
    quietly(keep, 48)


@pytest.mark.parametrize(
    "rows", [lambda step: random.Random(step).randint(16, 1024), lambda step: 16 + 32 * step]
)
def test_batches_of_changing_size_raise_no_alarm(rows):
    assert "accumulation" not in set(quietly(None, 60, rows=rows).findings()["kind"])


def test_a_graph_from_before_the_fit_is_no_running_total():
    model = Net()
    model.last = model(torch.ones(1, WIDTH))
    for _ in range(100):
        model.last = model.last.sin()
    with MemoryTracker(model) as tracker, torch.no_grad():
        for _ in range(8):
            with tracker.step("test"):
                model(torch.ones(1, WIDTH))
    assert len(tracker.results.steps()) == 8
    assert tracker.results.findings().empty


def test_a_running_total_is_still_a_leak_when_it_is_too_long_to_follow():
    weight, total = torch.ones(1, requires_grad=True), 0
    with pytest.warns(MemcallbacksWarning, match="`total`"), MemoryTracker(trace="none") as tracker:
        for _ in range(1500):
            with tracker.step():
                total = total + weight * 2
    assert "the graphs of 1,500 steps" in found(tracker.results, "leak").message


class Touchy:
    """Records every time that code of its own is run."""

    touches = []  # noqa: RUF012

    def __getattribute__(self, name):
        Touchy.touches.append(name)
        return object.__getattribute__(self, name)

    def __repr__(self):
        Touchy.touches.append("repr")
        return "touchy"


class TouchyList(list):
    def __iter__(self):
        Touchy.touches.append("iter")
        return super().__iter__()

    def __len__(self):
        Touchy.touches.append("len")
        return super().__len__()


def test_the_search_runs_no_code_of_the_user():
    model = Net()
    model.outputs, model.others = TouchyList(), {Touchy(): Touchy()}
    Touchy.touches.clear()
    leak = leak_of(lambda model, loss, step: model.outputs.append(model.hidden), model=model)
    assert Touchy.touches == []
    assert leak.holder == "self.outputs"


def test_the_search_passes_an_object_whose_class_has_no_module():
    model = Net()
    model.generated = eval("type('Generated', (), {})", {})()
    assert not hasattr(type(model.generated), "__module__")
    leak = leak_of(lambda model, loss, step: model.outputs.append(model.hidden), model=model)
    assert leak.holder == "self.outputs"


def test_the_search_keeps_no_local_alive():
    model, outlived, kept = Net(), [], []
    with pytest.warns(MemcallbacksWarning, match="`kept`"), MemoryTracker(model, trace="none") as tracker:
        for _ in range(8):
            with tracker.step():
                batch = torch.randn(8, WIDTH)
                model(batch).backward()
                kept.append(model.hidden)  # which shows that the search read this frame
            reference = weakref.ref(batch)
            del batch
            outlived.append(reference() is not None)
    assert not any(outlived)


def test_a_dict_from_locals_is_left_as_it_was():
    rate = 0.1
    settings = locals()
    assert leak_of(lambda model, loss, step: model.outputs.append(model.hidden)).holder == "self.outputs"
    assert settings == {"rate": rate}


def fits(tracker, *steps_of_each):
    for stage, count, each_step in steps_of_each:
        with tracker:
            for _ in range(count):
                with tracker.step(stage):
                    each_step()
    return tracker.results


def test_a_later_fit_that_clears_the_variable_does_not_erase_its_leak():
    def keep():
        KEPT.append(torch.ones(WIDTH, WIDTH))

    def keep_twelve():
        if len(KEPT) >= 12:
            KEPT.clear()
        keep()

    with pytest.warns(MemcallbacksWarning, match="`KEPT`"):
        run = fits(MemoryTracker(trace="none"), ("train", 24, keep), ("predict", 30, keep_twelve))
    leak = found(run, "leak")
    assert (leak.holder, leak.size_bytes) == ("KEPT", 24 * HIDDEN_BYTES)
    assert list(run.findings()["holder"].dropna()) == ["KEPT"]


def test_many_later_fits_do_not_erase_a_leak_that_has_no_name(monkeypatch):
    monkeypatch.setattr(random, "unsearched", [], raising=False)
    leaking = ("train", 40, lambda: random.unsearched.append(torch.ones(WIDTH, WIDTH)))
    run = fits(MemoryTracker(trace="none"), leaking, *[("val", 1, list)] * 10)
    assert "256.0 KiB a step" in found(run, "leak").message
