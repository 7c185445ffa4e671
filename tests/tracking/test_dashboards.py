"""With the real clients, on local files and in offline mode."""

import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from memcallbacks import MemcallbacksWarning
from memcallbacks.reports.palette import CATEGORIES
from memcallbacks.tracking.dashboards import publish
from tests.reports.runs import ODD_NAMES
from tests.support import run_python

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "DO_NOT_TRACK": "true",
}


def assert_shows_activations(png):
    colours = {"#" + bytes(colour).hex() for _, colour in Image.open(png).convert("RGB").getcolors(2**24)}
    assert CATEGORIES["activation"] in colours


def read_tensorboard(folder):
    events = EventAccumulator(str(folder)).Reload()
    (image,), (text,) = events.Images("memory/op_timeline"), events.Tensors("memory/top_ops/text_summary")
    assert_shows_activations(io.BytesIO(image.encoded_image_string))
    return text.step, text.tensor_proto.string_val[0].decode()


def test_a_fit_reaches_all_three():
    homes = {f"WANDB_{name}_DIR": str(Path("home").absolute()) for name in ("CACHE", "CONFIG", "DATA")}
    script = """
        import sys, lightning as L, torch, wandb
        from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
        from memcallbacks import MemoryTrackerCallback
        from memcallbacks.tracking.dashboards import publish

        class Net(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.wide = torch.nn.Linear(16, 1024)

            def training_step(self, batch):
                return self.wide(batch).relu().sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        loggers = [
            TensorBoardLogger("tb"), CSVLogger("csv"), MLFlowLogger(tracking_uri="file:mlruns"),
            WandbLogger(offline=True, save_dir="logger"),
        ]
        memory = MemoryTrackerCallback()
        trainer = L.Trainer(logger=loggers, callbacks=[memory], max_epochs=1, devices=1)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(3 * 512, 16), batch_size=512))
        wandb.finish()
        assert "matplotlib.pyplot" not in sys.modules or not sys.modules["matplotlib.pyplot"].get_fignums()
        with wandb.init(mode="offline", dir="bare") as bare:
            publish(memory.results, [bare], 3)
    """
    for folder in ("logger", "bare", "home"):
        Path(folder).mkdir()
    assert "memcallbacks:" not in run_python(script, env=OFFLINE | homes).stderr

    step, text = read_tensorboard("tb/lightning_logs/version_0")
    (mlflow_text,) = Path("mlruns").glob("**/artifacts/memory/top_ops.txt")
    assert step == 3
    for table in (text, mlflow_text.read_text()):  # 512 * 1024 floats are 2 MiB
        assert re.search(r"wide\.forward\.linear_1 +aten::linear +\S+ +script\.py:\d+ +2\.000", table)
    assert_shows_activations(mlflow_text.with_name("op_timeline.png"))
    for folder in ("logger", "bare"):
        (run,) = Path(folder, "wandb").glob("offline-run-*")
        (image,), (table,) = run.glob("**/op_timeline*.png"), run.glob("**/top_ops*.table.json")
        assert_shows_activations(image)
        table = json.loads(table.read_text())
        rows = {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["data"]}
        assert rows["wide.forward.linear_1"]["alloc_mib"] == 2
        assert b"memory/op_timeline" in next(run.glob("*.wandb")).read_bytes()


def test_a_bare_writer_gets_names_as_text_even_if_another_fails(made):
    from tensorboard.plugin_util import markdown_to_safe_html
    from torch.utils.tensorboard import SummaryWriter

    class BrokenWriter(SummaryWriter):
        def add_image(self, *_, **__):
            raise OSError("disk full")

    run = made(module=f"{ODD_NAMES[0]}\n*a*")
    with BrokenWriter("broken") as broken, SummaryWriter("tb") as writer:
        with pytest.warns(MemcallbacksWarning, match="disk full"):
            publish(run, [object(), broken, writer], 7)
        step, text = read_tensorboard("tb")
    assert step == 7
    assert r"&lt;script&gt;alert(1)&lt;/script&gt;\n*a*.backward.mm_1" in markdown_to_safe_html(text)


def test_an_untraced_run_sends_nothing(made):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("tb") as writer:
        publish(made(traced=[]), [writer], 0)
    assert not any(EventAccumulator("tb").Reload().Tags().values())
