"""Today's pickles name nothing private, and those of release 0.1.0 still load. Never make those again.

Release 0.1.0 wrote the files in `pickles/`. Each model is `net()` with its plan for the lowest peak on 2,048
rows. The callback and the answers are about the stored run of format version 1, in the folder `run`.
"""

import copy
import io
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import memcallbacks
from tests.planning.harness import outcome, step_peak
from tests.support import ROOT, run_python
from tests.trainers import Regressor, loader, trainer

OLD = Path(__file__).parent / "pickles"
LEVELS = pytest.mark.parametrize("level", ["module", "op"])


def net():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.1)) for _ in range(4)))


def job(model):
    return model, lambda batch: model(batch).square().mean(), torch.ones(2048, 8)


def planned(level):
    model = net()
    model.plan = memcallbacks.plan_checkpoints(*job(model), level=level)
    model.handle = model.plan.apply(model)
    return model


def reloaded(value):
    """A copy through `torch.save`, and the names of ours that the file holds."""
    names, file = set(), io.BytesIO()

    class Noting:
        __name__ = "noting"

        class Unpickler(pickle.Unpickler):
            def find_class(self, module, name):
                names.add(f"{module}.{name}")
                return super().find_class(module, name)

    torch.save(value, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), pickle_module=Noting(), weights_only=False)
    return loaded, {name for name in names if name.startswith("memcallbacks")}


def assert_trains_by_a_plan(model):
    assert outcome(*job(model)) == outcome(*job(net()))
    assert step_peak(*job(model)) < step_peak(*job(net())) - 6 * 2048 * 8 * 4
    with pytest.raises(memcallbacks.PlanError, match="DataParallel"):
        [module._replicate_for_data_parallel() for module in model.modules()]


def assert_can_be_planned_again(model):
    model.handle.remove()
    assert not any("forward" in vars(module) for module in model.modules())
    with model.plan.apply(model):
        assert_trains_by_a_plan(model)


@pytest.fixture
def stored_run():
    shutil.copytree(ROOT / "tests/store/stored/run_v1", "run")


@LEVELS
def test_a_planned_model_names_one_public_function(level):
    model = planned(level)
    loaded, names = reloaded(model)
    assert names == {"memcallbacks.restore"}
    for twin in (loaded, copy.deepcopy(model)):
        assert twin.plan == model.plan
        assert_trains_by_a_plan(twin)
        assert_can_be_planned_again(twin)
    assert_trains_by_a_plan(model)


def test_a_callback_names_only_its_own_class():
    memory = memcallbacks.MemoryTrackerCallback(trace=range(2), verbose=False)
    trainer(memory, max_epochs=1).fit(Regressor(), loader())
    loaded, names = reloaded(memory)
    assert names == {"memcallbacks.lightning.MemoryTrackerCallback"}
    assert list(loaded.results.steps().traced) == [True, True, False, False]


def test_a_fastai_export_with_a_plan_names_nothing_private():
    from fastai.basics import DataLoaders, load_learner

    from memcallbacks.fastai import MemoryTrackerCallback
    from tests.fastai.learners import learner

    learn = learner(MemoryTrackerCallback(verbose=False))
    learn.fit(1)
    learn.model, learn.opt = planned("module"), None
    learn.dls.new_empty = lambda: DataLoaders(device="cpu")  # which its plain lists cannot make
    learn.export("export.pkl")
    loaded, names = reloaded(load_learner("export.pkl"))
    assert names == {"memcallbacks.restore", "memcallbacks.fastai.MemoryTrackerCallback"}
    assert_trains_by_a_plan(loaded.model)


def test_a_pickle_from_a_later_release_says_so():
    with pytest.raises(ValueError, match=r"'hologram'.*Upgrade"):
        memcallbacks.restore("hologram")


@LEVELS
def test_an_old_planned_model_trains_and_is_saved_anew(level):
    model = torch.load(OLD / f"planned_{level}.pt", weights_only=False)
    assert (model.plan.level, len(model.plan.recomputed)) == (level, 3)
    again, names = reloaded(model)
    assert names == {"memcallbacks.restore"}
    for each in (model, again):
        assert_trains_by_a_plan(each)
        assert_can_be_planned_again(each)


def test_an_old_planned_model_loads_in_a_process_that_has_not_imported_us():
    script = (
        "import sys, torch; torch.load(sys.argv[1], weights_only=False)(torch.ones(2, 8)).sum().backward()"
    )
    run_python(script, OLD / "planned_module.pt")


def test_an_old_fastai_export_with_a_plan_trains():
    from fastai.learner import load_learner

    learn = load_learner(OLD / "export.pkl")
    assert_trains_by_a_plan(learn.model)
    assert learn.memory_tracker.results.steps().empty


def test_old_trackers_go_on_tracking(stored_run):
    old = pickle.loads((OLD / "trackers.pkl").read_bytes())
    trainer(old["lightning"], max_epochs=1).fit(Regressor(), loader(2))
    assert list(old["lightning"].results.steps().fit) == [0] * 40 + [1] * 2 + [2] * 2
    with old["loop"] as tracker:
        torch.ones(1)
    assert (tracker.results.path.name, list(tracker.results.steps().traced)) == ("loop", [False])


def test_old_answers_load(stored_run):
    old, run = pickle.loads((OLD / "answers.pkl").read_bytes()), memcallbacks.load("run")
    assert old["run"].steps().equals(run.steps())
    assert old["run"].tensors().equals(run.tensors())
    assert replace(old["peak"], exact=False) == run.peak()  # the run was killed, so it may have gone higher
    assert repr(old["summary"]).startswith("Peak: 2.")
    assert (old["size"], old["size"].predicted_peak_bytes) == (9043, 4194016)
    assert (type(old["error"]), old["error"].lowest_peak_bytes) == (memcallbacks.BudgetError, 123)
