"""Lightning and fastai 2 on a GPU."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.gpu.tracking import DEVICE, SQUARE, by_category, empty, stack
from tests.support import HAS_TORCHSCRIPT, MIB

pytestmark = pytest.mark.gpu

WIDE = 2048
WIDE_BYTES = WIDE * WIDE * 4


def rows(count, width=256):
    return DataLoader(torch.ones(count * 256, width), batch_size=256)


@pytest.fixture
def lightning():
    """Makes a module around some layers, a trainer, and the callback that it has."""
    package = pytest.importorskip("lightning.pytorch")
    from memcallbacks import MemoryTrackerCallback
    from tests.trainers import trainer

    class Module(package.LightningModule):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, batch):
            return self.layers(batch).float().square().mean()

        def training_step(self, batch):
            return self(batch)

        validation_step = test_step = training_step

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch.expand(-1, self.layers[0].in_features)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def make(layers, *others, watched=(DEVICE,), **options):
        memory = MemoryTrackerCallback(devices=watched, verbose=False)
        options = {"accelerator": "cuda", "devices": 1, "max_epochs": 1, **options}
        return Module(layers), trainer(*others, memory, **options), memory

    make.Callback = package.Callback
    return make


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_lightning_has_torchs_peaks_and_the_models_bytes(lightning, precision):
    class Peaks(lightning.Callback):
        def on_train_batch_end(self, *_):
            theirs.append(torch.cuda.max_memory_allocated(DEVICE))

        on_validation_batch_end = on_train_batch_end

    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported():
        pytest.skip("needs bfloat16")
    theirs = []
    module, trainer, memory = lightning(stack(3, device="cpu"), Peaks(), precision=precision)
    trainer.fit(module, rows(5), rows(2))
    run = memory.results
    assert list(run.steps()["peak_bytes"]) == theirs
    assert list(run.steps()["stage"]) == ["train"] * 5 + ["val"] * 2
    assert float(trainer.callback_metrics["memory/val/peak_mib"]) == max(theirs[5:]) / MIB
    sizes = by_category(run.breakdown("end", step=2))
    assert [sizes["parameter"], sizes["gradient"]] == [3 * SQUARE] * 2
    assert sizes["input"] == SQUARE + 512 * (precision == "16-mixed")  # forward also reads the loss's scale
    # In 16 bits a ReLU's output has half the size, and autocast's copy of a weight is saved too.
    saved = run.modules(step=2).set_index("module")["activation_bytes"]
    expected = [0, SQUARE] if precision == "32-true" else [SQUARE // 2] * 2
    assert [saved["layers.2"], saved["layers.3"]] == expected


@pytest.mark.parametrize("call", ["fit", "validate", "test", "predict"])
def test_lightning_reports_weights_that_do_not_fit(lightning, leave_room, capsys, call):
    module, trainer, memory = lightning(stack(4, WIDE, "cpu"))
    torch._C._cuda_clearCublasWorkspaces()  # or Lightning would, and gain room
    leave_room(5 * WIDE_BYTES // 2)
    with pytest.raises(torch.OutOfMemoryError):
        getattr(trainer, call)(module, rows(1, WIDE))
    report = memory.results.oom
    assert (report.device, report.step, report.module) == (DEVICE, None, "layers.4")
    assert report.moved_bytes == 4 * WIDE_BYTES
    assert by_category(report.breakdown)["parameter"] == 2 * WIDE_BYTES
    assert str(report) in capsys.readouterr().err
    assert memory.results.status == {0: "failed"}


def test_lightning_reports_a_batch_that_does_not_fit(lightning, leave_room):
    module, trainer, memory = lightning(stack(1, device="cpu"))
    leave_room(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.fit(module, DataLoader([torch.ones(256, 1), torch.ones(2**17, 1)], batch_size=None))
    report = memory.results.oom
    assert (report.step, report.requested_bytes, report.moved_bytes) == (None, 2**17 * 256 * 4, None)
    assert len(memory.results.steps()) == 1


def test_lightning_logs_each_device_and_the_highest(lightning, second_device):
    class Reader(lightning.Callback):
        def on_train_batch_end(self, *_):
            empty(size, second_device)
            theirs[:] = [torch.cuda.max_memory_allocated(index) / MIB for index in (0, 1)]

    size, theirs = torch.cuda.memory_allocated(DEVICE) + 512 * MIB, []
    module, trainer, _ = lightning(stack(1, device="cpu"), Reader(), watched=[DEVICE, second_device])
    trainer.fit(module, rows(2))
    first, second = theirs
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    for name in ("peak_mib", "epoch_peak_mib"):
        found = [logged[f"memory/train/{device}{name}"] for device in ("cuda0/", "cuda1/", "")]
        assert found == [first, second, second]


@pytest.fixture
def fastai():
    """Makes a learner of three training batches and two for validation, and the callback that it has."""
    if not HAS_TORCHSCRIPT:
        pytest.skip("fastai needs torch.jit.script")
    pytest.importorskip("fastai.learner")
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner

    from memcallbacks.fastai import MemoryTrackerCallback

    def make(layers, *others):
        row = torch.ones(layers[0].in_features)
        sets = ([(row, row)] * 256 * count for count in (3, 2))
        loaders = DataLoaders.from_dsets(*sets, bs=256, num_workers=0, device=torch.device(DEVICE))
        memory = MemoryTrackerCallback(devices=[DEVICE], verbose=False)
        return Learner(loaders, layers, loss_func=nn.MSELoss(), cbs=[*others, memory]), memory

    return make


def test_fastai_has_torchs_peaks_and_the_models_bytes(fastai):
    from fastai.callback.core import Callback

    theirs = []
    peaks = Callback(after_batch=lambda _: theirs.append(torch.cuda.max_memory_allocated(DEVICE)))
    learn, memory = fastai(stack(3, device="cpu"), peaks)
    learn.fit(1)
    assert list(memory.results.steps()["peak_bytes"]) == theirs
    assert dict(zip(learn.recorder.metric_names[1:], learn.recorder.values[0], strict=False))["peak_mib"] == (
        max(theirs) / MIB
    )
    sizes = by_category(memory.results.breakdown("end", step=2))
    assert [sizes[name] for name in ("parameter", "optimizer", "input")] == [n * SQUARE for n in (3, 6, 2)]


@pytest.mark.usefixtures("fastai")
def test_fastais_gpu_columns():
    from memcallbacks.fastai import MemoryTrackerCallback
    from tests.fastai.learners import At, learner, table

    learn = learner(MemoryTrackerCallback(), At("after_pred", lambda _: empty(256 * MIB), nth=7))
    learn.dls.cuda()
    learn.fit(2)
    assert table(learn)[1]["gpu_peaked_mib"] == pytest.approx(256, abs=2)
    assert table(learn)[1]["gpu_used_mib"] == pytest.approx(0, abs=1)


@pytest.mark.parametrize(("call", "arguments"), [("fit", [1]), ("validate", []), ("get_preds", [])])
def test_fastai_reports_weights_that_do_not_fit_and_a_later_fit_works(fastai, leave_room, call, arguments):
    learn, memory = fastai(stack(4, WIDE, "cpu"))
    leave_room(5 * WIDE_BYTES // 2)
    with pytest.raises(torch.OutOfMemoryError):
        getattr(learn, call)(*arguments)
    report = memory.results.oom
    assert (report.device, report.module, report.moved_bytes) == (DEVICE, "4", 4 * WIDE_BYTES)
    assert by_category(report.breakdown)["parameter"] == 2 * WIDE_BYTES

    leave_room(64 * WIDE_BYTES)
    learn.fit(1)  # not `validate`, since fastai still holds its lock
    assert (memory.results.oom, len(memory.results.steps())) == (None, 5)
