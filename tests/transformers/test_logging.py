"""The Trainer's log gains our metrics, and is otherwise as it was."""

from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import EarlyStoppingCallback, TrainerCallback

from memcallbacks.transformers import MemoryTrackerCallback
from tests.support import MIB, run_python
from tests.tracking.test_dashboards import OFFLINE, read_tensorboard
from tests.transformers.trainers import At, trainer


def without_times(entry):
    return {key: value for key, value in entry.items() if not key.endswith(("_runtime", "_second", "_time"))}


def test_an_entry_has_the_highest_peak_since_the_last():
    memory = MemoryTrackerCallback()
    spike = At("on_substep_end", lambda: torch.ones(4 * MIB), nth=3)
    hf = trainer(spike, memory, gradient_accumulation_steps=2, num_train_epochs=3, logging_steps=2)
    hf.train()
    logged = [entry["memory/train/peak_mib"] for entry in hf.state.log_history if "loss" in entry]
    assert [int(peak) // 16 for peak in logged] == [0, 1, 0]
    assert logged == list(memory.results.steps().groupby("epoch")["peak_bytes"].max() / MIB)
    of_epochs = [entry.get("memory/train/epoch_peak_mib") for entry in hf.state.log_history]
    assert of_epochs == [*memory.results.epochs()["peak_bytes"] / MIB, None]


def test_the_summary_takes_what_no_entry_did():
    hf = trainer(MemoryTrackerCallback)
    returned = hf.train().metrics
    (entry,) = hf.state.log_history
    assert {"memory/train/peak_mib", "memory/train/epoch_peak_mib"} <= set(entry) - set(returned)


def test_all_else_is_as_without_the_callback():
    class Adds(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logs["added"] = 1

    def outcome(*ours):
        each_epoch = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "num_train_epochs": 4}
        hf = trainer(*ours, Adds(), EarlyStoppingCallback(1, 100), **each_epoch, **best)
        returned = [hf.train().metrics, hf.evaluate(), hf.predict(hf.eval_dataset).metrics]
        history = [{k: v for k, v in each.items() if "memory/" not in k} for each in hf.state.log_history]
        assert (history != hf.state.log_history) == bool(ours)
        hf.create_model_card()
        card = Path("out/README.md").read_text()
        return list(map(without_times, returned + history)), hf.state.epoch, card.count("|"), "Mib" in card

    assert outcome() == outcome(MemoryTrackerCallback)


def test_a_fit_reaches_all_three_loggers():
    homes = {f"WANDB_{name}_DIR": str(Path("home").absolute()) for name in ("CACHE", "CONFIG", "DATA")}
    script = """
        import wandb
        from memcallbacks.transformers import MemoryTrackerCallback
        from tests.transformers.trainers import trainer

        loggers = ["tensorboard", "wandb", "mlflow"]
        options = {"logging_steps": 2, "eval_strategy": "epoch", "per_device_eval_batch_size": 1}
        hf = trainer(MemoryTrackerCallback, report_to=loggers, **options)
        hf.train()
        wandb.finish()
    """
    Path("home").mkdir()
    run_python(script, env=OFFLINE | homes | {"MLFLOW_TRACKING_URI": "file:mlruns"})

    at_the_end = ("memory/train/epoch_peak_mib", "memory/val/peak_mib", "memory/val/epoch_peak_mib")
    steps = {"memory/train/peak_mib": [2, 4], **{key: [4] for key in at_the_end}}
    (folder,), (wandb_run,) = Path("out/runs").iterdir(), Path("wandb").glob("offline-run-*")
    events = EventAccumulator(str(folder)).Reload()
    for key, expected in steps.items():
        assert [each.step for each in events.Scalars(f"train/{key}")] == expected
        (points,) = Path("mlruns").glob(f"**/metrics/{key}")
        assert [int(line.split()[2]) for line in points.read_text().splitlines()] == expected
        assert f"train/{key}".encode() in next(wandb_run.glob("*.wandb")).read_bytes()
    assert "lm_head" in read_tensorboard(folder)[1]
    assert "lm_head" in next(Path("mlruns").glob("**/artifacts/memory/top_ops.txt")).read_text()
    assert list(wandb_run.glob("**/op_timeline*.png"))
