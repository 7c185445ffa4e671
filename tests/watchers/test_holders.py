"""Who holds the memory that is no part of the model or the step."""

import copy
import gc
import sys
import weakref
from contextlib import suppress
from functools import lru_cache
from types import ModuleType, SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import memcallbacks
from memcallbacks import MemcallbacksWarning, MemoryTracker, MemoryTrackerCallback
from memcallbacks.watchers.heap import roots
from memcallbacks.watchers.heap.saved import CAN_READ
from memcallbacks.watchers.holders import watcher
from memcallbacks.watchers.holders.fits import FitSizes
from tests.conftest import choose_engine
from tests.support import MIB
from tests.trainers import QUIET
from tests.training import alarms, found

WIDTH = 512
WEIGHT = WIDTH * WIDTH * 4
reads_graphs = pytest.mark.skipif(not CAN_READ, reason="this torch cannot show what a graph has saved")


@pytest.fixture(params=["native", "profiler"])
def engine(request, monkeypatch):
    """For one test alone."""
    choose_engine(monkeypatch, request.param)


@pytest.fixture(autouse=True)
def no_earlier_fits(monkeypatch):
    monkeypatch.setattr(FitSizes, "_last", [])


def net(depth=2):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh())))


def block(mib=1):
    return torch.ones(mib * MIB // 4)


def checkpoint(count=4):
    return {"epoch": 3, "model": {f"layer{i}.weight": torch.ones(WIDTH, WIDTH) for i in range(count)}}


def train(model=None, steps=5, inside=None, between=None, rows=lambda step: 8, tracker=None, **options):
    model = model or net()
    optimizer = torch.optim.SGD(model.parameters())
    with tracker or MemoryTracker(model, optimizer, **options) as tracker:
        for step in range(steps):
            with tracker.step():
                model(torch.ones(rows(step), WIDTH)).sum().backward()
                if inside:
                    inside(step)
                optimizer.step()
                optimizer.zero_grad()
            if between:
                between(step)
    return tracker.results


def held(run, at="peak", step=None):
    """The bytes of each holder in `tensors()`, whose sizes must sum to the step's level."""
    table = run.tensors(at, step=step)
    level = {"peak": "peak_bytes", "start": "start_bytes", "end": "allocated_bytes"}[at]
    assert table["size_bytes"].sum() == run.steps().set_index("step")[level][table["step"][0]]
    sizes = table.groupby("holder")["size_bytes"].sum()
    return sizes[sizes >= MIB].to_dict()


def test_a_checkpoint_is_named_in_the_finding_the_summary_and_the_tables(engine):
    resumed = checkpoint(40)
    run = train()
    leftover = found(run, "leftover")
    assert (leftover.holder, leftover.size_bytes, leftover.severity) == ("resumed", 40 * WEIGHT, "info")
    assert "`del resumed`" in leftover.advice
    assert "`resumed` (a local of" in run.summary()
    assert held(run) == {"resumed": 40 * WEIGHT}
    for table in (run.tensors(), memcallbacks.live_tensors()):
        rows = table.query("holder == 'resumed'")[["category", "tensor_shape", "dtype", "size_bytes"]]
        assert rows.to_numpy().tolist() == [["other", (WIDTH, WIDTH), "float32", WEIGHT]] * 40
    assert run.tensors().query("category == 'other'")["holder"].isna().sum() <= 1
    resumed.clear()
    assert "leftover" not in set(train().findings()["kind"])


def test_what_a_checkpoint_shares_with_the_model_is_not_counted():
    model = net(4)
    state = {"model": model.state_dict(), "extra": block(3)}
    assert found(train(model), "leftover").size_bytes == 3 * MIB == state["extra"].nbytes


def test_attributes_of_several_layers_are_one_holder():
    model = net()
    model[0].cache, model[2].cache = block(2), [block(1)]
    assert held(train(model)) == {"self[*].cache": 3 * MIB}


def test_an_earlier_model_and_its_optimizer_are_told_apart():
    old = net(3)
    adam = torch.optim.Adam(old.parameters())
    old(torch.ones(WIDTH)).sum().backward()
    adam.step()
    adam.zero_grad()
    table = train().findings().query("kind == 'leftover'").set_index("holder")
    assert table["size_bytes"].to_dict() == {"adam": 6 * WEIGHT + 3 * 4, "old": 3 * WEIGHT}
    assert "optimizer state" in table["message"]["adam"]
    assert "another model" in table["message"]["old"]


def says_to_keep(run, holder):
    leftover = found(run, "leftover")
    assert leftover.holder == holder
    assert not any(word in leftover.advice for word in ("del ", "let go", "free", "no longer"))
    return leftover


def test_a_copy_that_the_steps_update_is_to_be_kept(engine):
    model = net()
    twin = copy.deepcopy(model).requires_grad_(False)

    def update(step):
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            ours.lerp_(theirs.detach(), 0.01)

    assert "The steps read it" in says_to_keep(train(model, inside=update), "twin").message


def test_an_average_that_is_updated_between_steps_is_to_be_kept():
    model_ema = net()
    says_to_keep(train(between=lambda step: model_ema[0].weight.data.mul_(0.9)), "model_ema")


def test_a_data_set_is_to_be_kept():
    images = block(16)
    loader = DataLoader(TensorDataset(images))
    assert says_to_keep(train(between=lambda step: next(iter(loader))), "images").size_bytes == 16 * MIB


def test_a_very_long_list_is_estimated_and_its_rows_are_real():
    samples = [torch.ones(256) for _ in range(8192)]
    run = train()
    leftover = found(run, "leftover")
    assert (leftover.size_bytes, "about 8.0 MiB" in leftover.message) == (len(samples) * 1024, True)
    assert set(run.tensors().query("holder == 'samples'")["size_bytes"]) == {1024}


@reads_graphs
@pytest.mark.parametrize(
    "lengths", [[1024] * 6, [256 + 4 * step for step in range(60)]], ids=["even", "rising"]
)
def test_the_graph_behind_a_kept_loss_is_named_in_the_highest_step(lengths):
    model = net(3)
    with MemoryTracker(model) as tracker:
        for rows in lengths:
            with tracker.step("val"):
                loss = model(torch.ones(rows, WIDTH)).sum()
    run = tracker.results
    leftover = found(run, "leftover")
    saved = 4 * lengths[-2] * WIDTH * 4 + loss.nbytes  # the input and each layer's output
    assert (leftover.holder, leftover.size_bytes) == ("loss", saved)
    assert run.tensors().query("holder == 'loss' and category == 'other'")["size_bytes"].sum() == saved
    assert "graph of an earlier step" in leftover.message
    assert ".detach()" in leftover.advice


@reads_graphs
def test_reading_a_graph_runs_no_hook():
    unpacked = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], unpacked.append):
        kept = block(4).requires_grad_().exp().sum()
    assert held(train()) == {"kept": 8 * MIB + kept.nbytes}  # the leaf and the result
    assert unpacked == []


def test_a_model_that_waits_for_the_collector_is_named_and_not_collected():
    gc.disable()
    try:
        old = net(4)
        old.owner = SimpleNamespace(model=old)
        reference = weakref.ref(old)
        del old
        leftover = found(train(), "leftover")
        assert reference() is not None
    finally:
        gc.enable()
    assert (leftover.holder, leftover.size_bytes) == ("Sequential", 4 * WEIGHT)
    assert "gc.collect()" in leftover.advice


def test_the_last_traceback_of_a_session_is_named(monkeypatch):
    def fail():
        hidden = block(6)
        raise ValueError(len(hidden))

    try:
        fail()
    except ValueError as error:
        monkeypatch.setattr(sys, "last_value", error, raising=False)
    leftover = found(train(), "leftover")
    assert (leftover.holder, leftover.size_bytes) == ("sys.last_value", 6 * MIB)
    assert "sys.last_traceback" in leftover.advice


def test_a_notebooks_history_is_named_unless_a_variable_has_the_tensor_too(monkeypatch):
    history = {1: block(5), 2: block(3)}
    for name, value in {"_oh": history, "Out": history, "_": history[2], "_1": history[1]}.items():
        monkeypatch.setitem(globals(), name, value)
    monkeypatch.setitem(globals(), "features", history[2])
    del history, value
    run = train()
    assert held(run) == {"Out": 5 * MIB, "features": 3 * MIB}
    assert "%reset -f out" in run.findings().set_index("holder")["advice"]["Out"]


@pytest.fixture
def library(monkeypatch, all_libraries):
    module = ModuleType("some_library.tables")
    module.__file__ = "/site-packages/some_library/tables.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def define(code):
        exec(compile(f"import functools, torch\n{code}", module.__file__, "exec"), vars(module))
        return module

    return define


@pytest.mark.parametrize(
    ("code", "holder"),
    [
        ("_masks = {8: torch.ones(2**20)}", "_masks"),
        ("class Rope: tables = [torch.ones(2**20)]", "Rope.tables"),
        ("class State: pass\nstate = State()\nstate.pool = {'a': [torch.ones(2**20)]}", "state.pool"),
        ("@functools.lru_cache(8)\ndef mask(size): return torch.ones(size)\nmask(2**20)", "mask"),
    ],
)
def test_a_librarys_cache_is_named(library, code, holder):
    library(code)
    leftover = found(train(), "leftover")
    assert (leftover.holder, leftover.size_bytes) == (holder, 4 * MIB)
    assert "cache_clear" in leftover.advice or "some_library" in leftover.advice


def test_live_tensors_in_a_profiled_step_does_not_flood_its_trace(library, on_profiler):
    library("_masks = {8: torch.ones(2**20)}")
    crowd = [[SimpleNamespace(**{name: [[]] for name in "abcdefgh"}) for _ in range(200)] for _ in range(200)]
    run = train(steps=1, inside=lambda step: memcallbacks.live_tensors())
    assert run.steps()["traced"].all()
    crowd.clear()
    assert "_masks" in set(memcallbacks.live_tensors()["holder"])


def test_a_leak_in_a_librarys_global_is_named(library):
    module = library("_seen = []")
    with pytest.warns(MemcallbacksWarning, match="`_seen`"):
        run = train(steps=40, inside=lambda step: module._seen.append(torch.ones(MIB // 16)))
    assert found(run, "leak").size_bytes == 10 * MIB
    assert list(run.findings()["holder"].dropna()) == ["_seen"]


def test_a_leak_in_a_cached_special_method_is_named(monkeypatch):
    monkeypatch.setattr(watcher, "_FREE_WORK", sys.maxsize)  # what other tests have left would use it up

    class Clips:
        @lru_cache(maxsize=None)  # noqa: B019, UP033
        def __getitem__(self, index):
            return torch.ones(MIB // 16)

    clips = Clips()
    with pytest.warns(MemcallbacksWarning, match="lru_cache"):
        run = train(steps=40, between=lambda step: clips[step])
    assert found(run, "leak").holder == "Clips.__getitem__"
    cached = 39 * MIB // 4  # by the last step, whose peak may have a tenth without a name
    assert cached - run.peak().peak_bytes / 10 <= held(run)["Clips.__getitem__"] <= cached


def test_a_repeat_has_the_holders_of_its_own_time():
    kept = {"checkpoint": block(8)}
    other = []

    def swap(step):
        if step == 6:
            other.append(block(8))
            kept.clear()

    run = train(steps=10, between=swap)
    twins = run.steps().set_index("step")["same_as_step"]
    assert twins[6] == twins[7] == 2
    assert held(run, step=6) == {"kept": 8 * MIB}
    assert held(run, step=7) == {}


def test_a_step_that_is_stored_late_has_the_holders_of_its_own_time():
    early, late = [], []

    def change(step):
        if step == 5:
            early.append(block(8))
        if step == 8:
            early.clear()
            late.append(block(4))

    run = train(steps=12, between=change)
    assert run.tensors()["step"][0] == 6
    assert held(run) == {"early": 8 * MIB}
    assert found(run, "leftover").holder == "early"


@pytest.mark.parametrize("reuses", [True, False], ids=["one tracker", "a tracker for each"])
def test_a_sweep_that_keeps_its_models_grows_by_one_a_fit(reuses):
    results, tracker = [], MemoryTracker() if reuses else None
    for rate in range(4):
        model = net()
        run = train(model, tracker=tracker)
        results.append({"rate": rate, "model": model})
    leftover = found(run, "leftover")
    assert (leftover.holder, leftover.size_bytes) == ("results", 3 * 2 * WEIGHT)
    assert "gains one 2.0 MiB model a fit" in leftover.message


def test_a_holder_that_stays_as_it_is_does_not_grow_with_the_fits():
    frozen = net()
    messages = [found(train(), "leftover").message for _ in range(3)]
    assert [message.split(" holds ")[1][:7] for message in messages] == [f"{len(frozen) / 2} MiB"] * 3
    assert not any("a fit" in message for message in messages)


class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def training_step(self, batch):
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_lightning_callback_that_no_variable_holds_is_reached_through_the_trainer():
    class Snapshots(L.Callback):
        def on_fit_start(self, trainer, module):
            self.initial = checkpoint()

    memory = MemoryTrackerCallback(verbose=False)
    loader = DataLoader(torch.ones(8, WIDTH), batch_size=2)
    L.Trainer(callbacks=[Snapshots(), memory], max_epochs=1, logger=False, **QUIET).fit(Lit(), loader)
    leftover = found(memory.results, "leftover")
    assert (leftover.holder.endswith("callbacks[0].initial"), leftover.size_bytes) == (True, 4 * WEIGHT)


def test_the_logits_that_a_trainer_gathers_are_named():
    from transformers import Trainer, TrainingArguments

    from memcallbacks.transformers import MemoryTrackerCallback

    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(8, 2048)

        def forward(self, input_ids, labels=None):
            logits = self.embed(input_ids)
            return {"loss": logits.mean(), "logits": logits}

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8, (48, 128))]  # of 1 MiB of logits
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments("out", max_steps=2, eval_strategy="epoch", **sizes, **quiet)
    memory = MemoryTrackerCallback(verbose=False)
    options = {"eval_dataset": rows, "compute_metrics": lambda _: {}, "callbacks": [memory]}
    Trainer(Words(), arguments, train_dataset=rows, **options).train()
    run = memory.results
    assert alarms(run) == []
    assert list(run.findings()["holder"].dropna()) == ["all_preds.tensors"]
    assert held(run)["all_preds.tensors"] == (47 + 48) * MIB  # it is joined to the last batch's
    assert run.breakdown().set_index("category")["size_bytes"]["input"] < MIB


@pytest.mark.parametrize("trace", ["auto", "none"])
def test_running_out_of_memory_names_the_holders_but_not_the_steps_own(engine, trace):
    resumed, model = checkpoint(8), net()
    with suppress(RuntimeError), MemoryTracker(model, trace=trace) as tracker, tracker.step():
        hidden = model(torch.ones(2048, WIDTH))
        torch.empty(2**60 + len(hidden) + len(resumed), dtype=torch.uint8)
    (advice,) = (tip for tip in tracker.results.oom.advice if " holds " in tip)
    assert advice.startswith("`resumed` (a local of")
    assert "holds 8.0 MiB." in advice
    assert tracker.results.oom.tensors.query("holder == 'resumed'")["size_bytes"].sum() == 8 * WEIGHT


def test_a_steady_run_searches_once_and_keeps_nothing_alive(monkeypatch):
    searches = []
    monkeypatch.setattr(watcher, "search_all", lambda *given: searches.append(1) or roots.search_all(*given))
    resumed, gone = checkpoint(), []
    reference = weakref.ref(resumed["model"]["layer0.weight"].untyped_storage())

    def drop(step):
        if step == 30:
            resumed.clear()
            gone.append(reference() is None)

    gc.disable()
    try:
        train(steps=40, between=drop, rows=lambda step: 8 + step % 7)
    finally:
        gc.enable()
    assert (len(searches), gone) == (1, [True])
