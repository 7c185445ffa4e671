"""The ways that people attach the callback and drive a Trainer."""

import gc
import json
import pickle
import weakref
from pathlib import Path

import pytest
import transformers
from huggingface_hub.utils import filter_repo_objects

import memcallbacks
from memcallbacks.transformers import MemoryTrackerCallback
from tests.support import run_python
from tests.transformers.trainers import At, columns, llama, stages, texts, trainer


@pytest.fixture(autouse=True)
def checkpoints_load(monkeypatch):
    """transformers 4.46 cannot load its own random state under the default of torch 2.6."""
    if transformers.__version__.startswith("4.46."):
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


@pytest.mark.parametrize("restores", [False, True])
def test_a_resumed_fit_continues_the_run(restores):
    options = {
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "save_strategy": "steps",
        "save_steps": 3,
    }
    trainer(MemoryTrackerCallback, **options).train()
    memory = MemoryTrackerCallback()
    trainer(memory, restore_callback_states_from_checkpoint=restores, **options).train("out/checkpoint-3")
    names = ("step", "fit", "epoch", "batch_idx", "global_step")
    assert columns(memory, *names)[7:] == [(7, 0, 1, 3, 3), (8, 1, 1, 2, 3), (9, 1, 1, 3, 3)]
    assert memory.results.path.name == "memory"


def test_a_checkpoint_needs_nothing_of_ours():
    def files(*callbacks, folder):
        trainer(*callbacks, output_dir=folder, save_strategy="steps", save_steps=2).train()
        return {path.name: path.read_bytes() for path in Path(folder, "checkpoint-2").iterdir()}

    plain, ours = files(folder="plain"), files(MemoryTrackerCallback, folder="out")
    assert set(ours) == set(plain)
    assert [name for name in ours if b"memcallbacks" in ours[name]] == ["trainer_state.json"]
    assert json.loads(ours["trainer_state.json"])["stateful_callbacks"]["memcallbacks"]["path"]
    assert trainer(restore_callback_states_from_checkpoint=True).train("out/checkpoint-2").global_step == 4


def test_one_instance_serves_trainers_in_turn_and_keeps_none_alive():
    memory = MemoryTrackerCallback()
    for folder in ("first", "second"):
        hf = trainer(output_dir=folder, max_steps=1)
        for call in (hf.train, hf.evaluate):
            hf.add_callback(memory)
            call()
    assert columns(memory, "fit", "stage") == [
        (2 * turn + (stage == "val"), stage) for turn in range(2) for stage in ("train", "val", "val")
    ]
    model = weakref.ref(hf.model)
    del hf, call
    gc.collect()
    assert model() is None


def test_each_trial_has_a_new_model():
    memory = MemoryTrackerCallback(trace="all")
    hf = trainer(memory, given={"model_init": llama}, max_steps=1)
    for step in range(2):
        hf.train()
        assert "lm_head" in set(memory.results.ops(step=step)["module"])


def test_a_trainer_inside_a_fit_takes_no_steps_of_it():
    memory = MemoryTrackerCallback()
    inner = trainer(memory)
    trainer(At("on_pre_optimizer_step", inner.evaluate), memory, max_steps=1).train()
    assert stages(memory) == ["train"]
    assert "optimizer" in set(memory.results.ops()["phase"])


def test_two_callbacks_both_measure():
    both = MemoryTrackerCallback(dirpath="one"), MemoryTrackerCallback(dirpath="two")
    trainer(*both, max_steps=2).train()
    assert list(map(stages, both)) == [["train"] * 2] * 2


def test_a_push_would_not_upload_the_run():
    hf = trainer(MemoryTrackerCallback, max_steps=1)
    assert not list(Path("out").glob("*"))
    hf.args.push_to_hub = True  # the constructor would have made a repository
    hf.evaluate()
    files = [path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()]
    assert files and not list(filter_repo_objects(files, ignore_patterns=["_*"]))


def test_the_callback_pickles_in_the_middle_of_a_fit():
    memory, pickles = MemoryTrackerCallback(), []
    trainer(memory, At("on_step_end", lambda: pickles.append(pickle.dumps(memory)), nth=2)).train()
    assert b"memcallbacks.transformers." not in pickles[0]  # only the public module is named
    assert pickle.loads(pickles[0]).results.path == memory.results.path


def test_two_ranks_store_one_run():
    script = """
        import os, torch
        from memcallbacks.transformers import MemoryTrackerCallback
        from tests.transformers.trainers import trainer

        def work(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
            store = f"file://{os.getcwd()}/store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
            options |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
            trainer(MemoryTrackerCallback(trace="all"), **options).train()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    assert run_python(script).stdout.count("Peak:") == 1
    run = memcallbacks.load("out/memory")
    assert run.status == {0: "finished", 1: "finished"}
    weights = sum(4 * each.numel() for each in llama().parameters())
    for rank in (0, 1):
        assert list(run.steps(global_rank=rank)["stage"]) == ["train", "train", "val"]
        sizes = run.breakdown("end", step=0, global_rank=rank).set_index("category")["size_bytes"]
        assert sizes["gradient"] == sizes["communication"] == weights


def test_it_names_the_import_for_the_other_frameworks():
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    for callbacks in ([MemoryTrackerCallback()], MemoryTrackerCallback()):
        # Older Lightning refuses it in words of its own, before any hook.
        with pytest.raises(ValueError, match=r"from memcallbacks import MemoryTracker|Expected a parent"):
            Trainer(callbacks=callbacks, max_steps=1, logger=False).fit(BoringModel())
    assert_names_our_import(memcallbacks.MemoryTrackerCallback)


def test_it_names_the_import_for_fastai():
    from memcallbacks.fastai import PeakMemMetric
    from tests.fastai.learners import learner

    for wrong in (MemoryTrackerCallback, MemoryTrackerCallback()):
        with pytest.raises(ValueError, match=r"from memcallbacks\.fastai import"):
            learner(wrong)
        with pytest.raises(ValueError, match=r"from memcallbacks\.fastai import"):
            learner(callback_fns=wrong)
    assert_names_our_import(PeakMemMetric)


def assert_names_our_import(kind):
    added = trainer()
    added.add_callback(kind)
    calls = (lambda: trainer(kind), lambda: trainer(kind()), added.train, lambda: added.predict(texts(1)))
    for call in calls:
        with pytest.raises(ValueError, match=r"from memcallbacks\.transformers import MemoryTrackerCallback"):
            call()


def test_a_missing_transformers_says_what_to_install():
    script = "import sys; sys.modules['transformers'] = None; import memcallbacks.transformers"
    assert "needs transformers: `pip install 'transformers[torch]'`" in run_python(script, check=False).stderr
