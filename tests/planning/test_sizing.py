"""`plan_split` and `max_batch_size` against real runs."""

import copy
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from benchmarks.sizing import batch_error, split_errors, tracked
from memcallbacks import BudgetError, MemoryTracker, max_batch_size, plan_split
from memcallbacks.errors import UsageError
from memcallbacks.planning.split import best_partition
from tests.planning import models
from tests.support import run_python
from tests.trainers import Regressor, loader, trainer


def run_of(build, folder, **options):
    model, loss, batch = build(**options)
    return tracked(model, lambda: loss(batch).backward(), folder)


def uneven():
    widths = [64, 256, 256, 128, 512, 64, 64, 256, 10]
    layers = (layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU()))
    return models.supervised(nn.Sequential(*layers), 64, 64)


def encoder():
    layers = (nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(5))
    return models.supervised(nn.Sequential(*layers), 8, 48, 32)


@pytest.mark.parametrize(
    ("build", "n_devices", "foreach"),
    [(uneven, 3, False), (uneven, 2, True), (encoder, 3, False), (lambda: models.resnet(blocks=5), 2, False)],
)
def test_each_stage_is_within_a_tenth_of_its_peak_alone(build, n_devices, foreach, tmp_path):
    model, _, batch = build()
    split, errors = split_errors(model, batch, n_devices, tmp_path, foreach=foreach)

    assert len(split.cuts) == n_devices - 1
    assert list(split.device_map) == [name for name, _ in model.named_children()]
    assert errors == pytest.approx([0] * n_devices, abs=0.1)


def test_the_partition_agrees_with_brute_force():
    rng = np.random.default_rng(0)
    for n_stages in (1, 2, 3, 7):
        peaks = np.where(np.triu(np.ones((8, 8)), 1), rng.random((8, 8)), np.inf)

        def highest(borders, peaks=peaks):
            return max(peaks[pair] for pair in itertools.pairwise(borders))

        best = min(highest([0, *cuts, 7]) for cuts in itertools.combinations(range(1, 7), n_stages - 1))
        assert highest(best_partition(peaks, n_stages)) == best


def test_equal_blocks_are_shared_equally_and_layers_can_be_named(tmp_path):
    run = run_of(models.mlp, tmp_path, depth=8)
    split = plan_split(run, 2, layers=[str(block) for block in reversed(range(8))])

    assert split.cuts == ["4"]
    assert "stage 1" in str(split)
    assert plan_split(run, 1).predicted_peak_bytes == pytest.approx(run.peak().peak_bytes, rel=0.01)
    for n_devices, options, message in [
        (0, {}, "n_devices=0"),
        (3, {"layers": ["0", "1"]}, "need as many layers"),
        (2, {"layers": ["0", "nowhere"]}, "'nowhere' ran no operator"),
        (2, {"layers": ["0", "0.1"]}, "is a part of '0'"),
        (2, {"layers": "01"}, "list of names"),
        (2, {"step": 9}, "was not traced"),
    ]:
        with pytest.raises(UsageError, match=message):
            plan_split(run, n_devices, **options)


def test_a_trunk_is_opened_up_and_its_blocks_are_not(tmp_path):
    layers = list(plan_split(run_of(models.gpt, tmp_path, layers=3), 2).device_map)
    inner = ["wte", "wpe", "drop", "h.0", "h.1", "h.2", "ln_f"]
    assert layers == [*(f"transformer.{name}" for name in inner), "lm_head"]


@pytest.mark.parametrize("build", [models.resnet, models.gpt, encoder])
def test_the_peak_at_four_times_the_batch_is_foreseen(build, tmp_path):
    model, loss, batch = build()
    assert abs(batch_error(model, loss, batch[:1], (2, 4, 16), tmp_path)) < 0.0001


def test_the_peak_may_move_from_the_optimizer_to_backward(tmp_path):
    """A line through two peaks would be flat here. And one step each shows no old optimizer state."""
    model = models.stack(nn.GELU, depth=4, width=256)

    def run(size, steps):
        optimizer, batch = torch.optim.Adam(model.parameters(), foreach=True), torch.randn(size, 256)
        with MemoryTracker(model, optimizer, dirpath=tmp_path / f"{size}") as tracker:
            for _ in range(steps):
                with tracker.step(batch=batch):
                    model(batch).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return tracker.results

    runs, budget = [run(8, steps=1), run(16, steps=1)], 12 * 2**20
    size = max_batch_size(runs, "12MiB")

    assert {run.peak().phase for run in runs} == {"optimizer"}
    assert run(size, steps=2).peak().peak_bytes == pytest.approx(size.predicted_peak_bytes, rel=0.001)
    assert size.predicted_peak_bytes <= budget < size.peak_bytes_at(size + 1)
    assert copy.deepcopy(size).predicted_peak_bytes == size.predicted_peak_bytes
    with pytest.raises(BudgetError, match="Not even a batch of 1"):
        max_batch_size(runs, "1MiB")
    for bad, message in [
        (runs[0], "two or more batch sizes"),
        ({8: runs[0], 16: "memory_logs"}, "Expected a run, not str"),
        ({0: runs[0], 16: runs[1]}, "0 is not a batch size"),
        ({16: runs[0], 8: runs[1]}, "no more memory"),
        ({8: runs[0], 16: run_of(models.resnet, tmp_path)}, "other operators"),
    ]:
        with pytest.raises(UsageError, match=message):
            max_batch_size(bad, budget)


def test_runs_without_the_needed_steps_are_refused(tmp_path):
    model, loss, batch = models.mlp(2)
    with MemoryTracker(model, dirpath=tmp_path / "untraced", trace="none") as untraced:
        loss(batch).backward()
    with MemoryTracker(model, dirpath=tmp_path / "forward") as forward:
        loss(batch)
    with pytest.raises(UsageError, match="was traced"):
        plan_split(untraced.results, 2)
    with pytest.raises(UsageError, match="backward pass"):
        plan_split(forward.results, 2)


class Sized(Regressor):
    def __init__(self, batch_size, sizes):
        super().__init__()
        self.save_hyperparameters()


def test_the_batch_size_is_a_plain_number_in_checkpoints_and_in_yaml(tmp_path):
    model = models.stack(nn.GELU)
    runs = {
        n: tracked(model, lambda n=n: model(torch.ones(n, 32)).sum().backward(), tmp_path) for n in (64, 128)
    }
    size = max_batch_size(runs, "1GiB")
    module = Sized(size, {"train": [size], "val": (size, 1)})
    fitter = trainer(logger=CSVLogger("logs"), max_epochs=1)
    fitter.fit(module, loader(1))
    fitter.save_checkpoint("sized.ckpt")

    expected = {"batch_size": int(size), "sizes": {"train": [int(size)], "val": (int(size), 1)}}
    loaded = run_python(
        "import torch; print(torch.load('sized.ckpt', weights_only=True)['hyper_parameters'])"
    )
    assert loaded.stdout.strip() == str(expected)
    assert Sized.load_from_checkpoint("sized.ckpt").hparams == expected
    assert f"batch_size: {size}\n" in Path(fitter.log_dir, "hparams.yaml").read_text()
    assert yaml.safe_load(yaml.safe_dump(size)) == size
    assert type(pickle.loads(pickle.dumps(size))) is int
    assert module.hparams.batch_size is module.hparams.sizes["train"][0] is size  # saving changed nothing
