"""The callback under real Trainers and loggers."""

import contextlib
import io
import pickle
import signal
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import memcallbacks
from memcallbacks import MemoryTrackerCallback
from tests.jobs import installed, nbytes
from tests.support import MIB, run_python
from tests.trainers import Regressor, loader, module_class, trainer


@pytest.fixture
def memory():
    return MemoryTrackerCallback(verbose=False)


def logged(logger, key):
    """A CSV logger's values of one metric, by step."""
    return pd.read_csv(Path(logger.log_dir, "metrics.csv")).dropna(subset=key).set_index("step")[key]


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_every_stage_is_tracked_into_one_run_beside_the_logs(package, capsys):
    memory, module = MemoryTrackerCallback(), module_class(package)()
    fitter = trainer(memory, package=package, logger=True, num_sanity_val_steps=1)
    fitter.fit(module, loader(3), loader(2))
    assert "Peak" in capsys.readouterr().out
    assert list(fitter.validate(module, loader(2), verbose=False)[0]) == ["val_loss"]
    fitter.test(module, loader(1), verbose=False)
    fitter.predict(module, loader(1))

    steps = memcallbacks.load("lightning_logs/version_0/memory").steps()
    epoch = ["train"] * 3 + ["val"] * 2
    assert list(steps.stage) == ["sanity", *epoch, *epoch, "val", "val", "test", "predict"]
    assert list(steps.step) == list(range(15))
    assert list(steps.fit) == [0] * 11 + [1, 1, 2, 3]
    assert list(steps.global_step[steps.stage == "train"]) == list(range(6))
    assert steps.peak_exact.all()
    assert steps.groupby(["fit", "epoch", "stage"]).traced.first().all()
    assert list(memory.results.epochs().step_count) == [1, 3, 2, 3, 2, 2, 1, 1]
    assert "net.0.forward.linear_1" in set(memory.results.ops(step=14).label)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_metrics_reach_every_logger_at_lightnings_steps_and_keep_spikes(memory, accumulate):
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    module = Regressor(spike=lambda module, index: 64 * (index == 1 and module.current_epoch == 0))
    fitter = trainer(memory, logger=loggers, log_every_n_steps=3, accumulate_grad_batches=accumulate)
    fitter.fit(module, loader(12), loader(2))

    peaks, steps = logged(loggers[0], "memory/train/peak_mib"), memory.results.steps()
    assert list(peaks.index) == list(logged(loggers[0], "loss").index)
    assert peaks.iloc[0] == pytest.approx(steps.peak_bytes[1] / MIB)
    assert peaks.iloc[0] - peaks.iloc[1] == pytest.approx(64, abs=0.5)
    epoch_ends = list(logged(loggers[0], "val_loss").index)
    for key in ("train/epoch_peak_mib", "train/epoch_delta_mib", "val/epoch_peak_mib", "val/rss_mib"):
        assert list(logged(loggers[0], f"memory/{key}").index) == epoch_ends
    board = EventAccumulator(loggers[1].log_dir).Reload().Scalars("memory/train/peak_mib")
    assert [(event.step, event.value) for event in board] == [(s, pytest.approx(v)) for s, v in peaks.items()]


def test_early_stopping_and_checkpoints_can_monitor_memory(memory):
    stopper = EarlyStopping("memory/train/epoch_peak_mib", patience=1, min_delta=1)
    saver = ModelCheckpoint("saved", monitor="memory/train/epoch_peak_mib")
    module = Regressor(spike=lambda module, _: [30, 10, 20, 1][module.current_epoch])
    fitter = trainer(stopper, saver, memory, max_epochs=4, enable_checkpointing=True)
    fitter.fit(module, loader(2))
    assert stopper.stopped_epoch == 2
    assert "epoch=1" in saver.best_model_path
    assert torch.load(saver.best_model_path, weights_only=True)["epoch"] == 1

    stopper = EarlyStopping("memory/val/epoch_peak_mib", patience=1, min_delta=1)
    trainer(stopper, memory, max_epochs=9).fit(Regressor(), loader(2), loader(1))
    assert stopper.stopped_epoch == 1


class TwoOptimizers(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters()) for index in (0, 3)]


class Lbfgs(Regressor):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


class Frozen(Regressor):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)


class Skips(Regressor):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self(batch)

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Regressor, {}),
        (Regressor, {"precision": "bf16-mixed"}),
        (Regressor, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
        (Regressor, {"val_check_interval": 2}),
        (TwoOptimizers, {}),
        (Lbfgs, {}),
        (Frozen, {}),
        (Skips, {}),
    ],
)
def test_a_watched_fit_gives_the_same_weights_and_sound_tables(memory, kind, options):
    plain = kind()
    trainer(**options).fit(plain, loader(shuffle=True), [loader(1), loader(2)])
    watched, before = kind(), installed()
    trainer(memory, **options).fit(watched, loader(shuffle=True), [loader(1), loader(2)])
    assert installed() == before
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))

    run = memory.results
    steps, epochs = run.steps(), run.epochs()
    assert (steps.stage == "train").sum() == 8
    assert steps.peak_exact.all()
    assert list(epochs.step_count) == list(steps.groupby(["epoch", "stage"]).size())
    assert (
        epochs.peak_bytes.to_numpy() >= steps.groupby(["epoch", "stage"]).peak_bytes.max().to_numpy()
    ).all()
    ops = run.ops()
    assert set(ops.phase[ops.op == "aten::linear"]) == {"forward"}
    assert set(ops.phase[ops.op.isin(["aten::addcdiv_", "aten::dot"])]) == {"optimizer"}
    trained = nbytes(parameter for parameter in watched.parameters() if parameter.requires_grad)
    assert run.modules(step=0).gradient_bytes[0] == trained


@pytest.mark.parametrize("dirpaths", [(None, None), ("same", "same"), ("first", "second")])
def test_a_fit_resumed_in_mid_epoch_keeps_its_history(dirpaths):
    first, second = (MemoryTrackerCallback(dirpath=dirpath, verbose=False) for dirpath in dirpaths)
    saver = ModelCheckpoint("saved", every_n_train_steps=6)
    trainer(first, saver, max_steps=6, logger=True, enable_checkpointing=True).fit(Regressor(), loader())
    trainer(second, max_epochs=3, logger=True).fit(Regressor(), loader(), ckpt_path=saver.best_model_path)
    steps = second.results.steps()
    assert list(steps.step) == list(range(len(steps)))
    assert list(steps.fit[:7]) == [0] * 6 + [1]
    assert (steps.epoch[6], steps.global_step[6], steps.epoch.iloc[-1]) == (1, 6, 2)
    assert second.results.ops(step=0).equals(first.results.ops(step=0))
    assert (second.results.path == first.results.path) == (dirpaths[0] == "same")


def test_an_earlier_run_is_never_overwritten():
    runs = [MemoryTrackerCallback(dirpath="run", verbose=False) for _ in range(2)]
    trainer(runs[0], max_epochs=1).fit(Regressor(), loader())
    with pytest.warns(memcallbacks.MemcallbacksWarning, match="run is taken .* stored in .*run_1"):
        trainer(runs[1], max_epochs=2).fit(Regressor(), loader())
    assert [(memory.results.path.name, len(memory.results.steps())) for memory in runs] == [
        ("run", 4),
        ("run_1", 8),
    ]


def test_the_tuners_trials_are_not_part_of_the_run(memory):
    module = Regressor()
    module.lr = 0.1
    fitter = trainer(memory, max_epochs=1)
    Tuner(fitter).lr_find(module, loader(), num_training=4)
    assert not Path("memory_logs").exists()
    fitter.fit(module, loader())
    assert list(memory.results.steps().step) == [0, 1, 2, 3]
    assert memory.results.path.parts[-2:] == ("memory_logs", "version_0")


@pytest.mark.parametrize("error", [ZeroDivisionError("the user's"), KeyboardInterrupt()])
def test_an_exception_goes_on_unchanged_and_the_run_so_far_opens(memory, error):
    def spike(module, index):
        if index == 2:
            raise error
        return 0

    before = installed()
    if isinstance(error, Exception):
        with pytest.raises(ZeroDivisionError) as raised:
            trainer(memory).fit(Regressor(spike), loader())
        assert raised.value is error
    else:
        with contextlib.suppress(SystemExit):  # older Lightning returns instead
            trainer(memory).fit(Regressor(spike), loader())
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning leaves Ctrl-C ignored
    assert installed() == before
    run = memcallbacks.load(memory.results.path)
    assert list(run.steps().batch_idx) == [0, 1, 2]
    assert run.status == {0: "failed" if isinstance(error, Exception) else "interrupted"}


def test_lightnings_own_profiler_wins_over_the_profiler_engine(memory, on_profiler):
    fitter = trainer(memory, profiler="pytorch")
    with pytest.warns(memcallbacks.MemcallbacksWarning, match="pauses") as caught:
        fitter.fit(Regressor(), loader(6))
    assert sum("memcallbacks" in str(warning.message) for warning in caught) == 1
    assert "aten::addmm" in {event.name for event in fitter.profiler.function_events}
    steps = memory.results.steps()
    assert len(steps) == 12
    assert steps.peak_bytes.isna().any()
    assert steps.rss_bytes.notna().all()


def test_lightnings_own_profiler_runs_beside_the_recorder(memory):
    fitter = trainer(memory, profiler="pytorch")
    fitter.fit(Regressor(), loader(6))
    assert "aten::addmm" in {event.name for event in fitter.profiler.function_events}
    assert memory.results.steps().peak_exact.tolist() == [True] * 12


def test_the_callback_pickles_before_and_after_a_fit(memory):
    memory = pickle.loads(pickle.dumps(memory))
    trainer(memory).fit(Regressor(), loader())
    assert len(pickle.loads(pickle.dumps(memory)).results.steps()) == 8


def test_both_command_lines_take_it_from_yaml_and_leave_stderr_free_of_profiler_noise():
    Path("config.yaml").write_text(
        "trainer:\n  max_epochs: 1\n  logger: false\n  callbacks:\n"
        "    - class_path: memcallbacks.MemoryTrackerCallback\n"
        "      init_args: {trace: [1, 2], dirpath: run, devices: [cpu], verbose: false}\n"
    )
    result = run_python(
        """
        import importlib, sys
        from tests.trainers import loader, module_class

        for name in ("lightning.pytorch", "pytorch_lightning"):
            cli = importlib.import_module(name + ".cli").LightningCLI(
                module_class(importlib.import_module(name)),
                args=["-c", "config.yaml"],
                run=False,
                save_config_callback=None,
            )
            cli.trainer.fit(cli.model, loader())
        """,
        warns="run is taken",
    )
    for folder in ("run", "run_1"):
        assert list(memcallbacks.load(folder).steps().traced) == [False, True, True, False]
    assert ".cpp" not in result.stderr


def test_importing_the_callback_leaves_lightnings_messages_with_the_users_logger():
    result = run_python(
        """
        import logging, pytorch_lightning
        from memcallbacks import MemoryTrackerCallback

        logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
        pytorch_lightning.Trainer(callbacks=[MemoryTrackerCallback()], logger=False)
        """
    )
    assert "GPU available" not in result.stdout + result.stderr


def test_without_lightning_the_error_says_what_to_install():
    result = run_python(
        """
        import sys
        sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
        from memcallbacks import MemoryTrackerCallback
        """,
        check=False,
    )
    assert "pip install lightning" in result.stderr


def test_rank_0_always_joins_the_broadcast_with_a_message_of_one_size(memory, monkeypatch):
    """XLA's broadcast sends what `torch.save` writes, and hangs unless all ranks send as much."""
    fitter, sizes = trainer(memory, logger=CSVLogger("logs")), []

    def broadcast(message):
        torch.save(message, file := io.BytesIO())
        sizes.append(file.tell())
        return message

    monkeypatch.setattr(fitter.strategy, "broadcast", broadcast)
    for folder in ("logs", "é" * 200, "long/" * 2000):
        monkeypatch.setattr(CSVLogger, "log_dir", folder)
        memory.setup(fitter, Regressor(), "fit")
    monkeypatch.setattr(CSVLogger, "log_dir", property(lambda _: 1 / 0))
    with pytest.warns(memcallbacks.MemcallbacksWarning, match="ZeroDivisionError"):
        memory.setup(fitter, Regressor(), "fit")
    assert sizes == [sizes[0]] * 4


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_end", "on_fit_end"])
def test_a_spike_in_a_hook_outside_the_epochs_is_the_runs_peak(hook, memory):
    module = Regressor()
    setattr(module, hook, lambda: torch.empty(64 * MIB, dtype=torch.uint8))
    trainer(memory).fit(module, loader())
    peak = memory.results.peak()
    assert 64 * MIB < peak.peak_bytes < 64 * MIB + memory.results.steps().peak_bytes.max()
    assert (peak.exact, peak.between_steps, peak.op) == (True, True, "aten::empty")
