"""`memcallbacks run` gives each trainer its callback."""

import sys
from pathlib import Path

import pytest

import memcallbacks
from tests.launch.commands import execute, run, write
from tests.support import ROOT

LIGHTNING = """
import sys, torch, {package} as lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.layer(torch.ones(8))  # as models do to find a size

    def training_step(self, batch):
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

class Logger(lightning.loggers.CSVLogger):
    def finalize(self, status):
        print("logger:", status)

if __name__ == "__main__":
    data = torch.utils.data.DataLoader(torch.ones(12, 8), 2)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=Logger("."), {options})
    trainer.fit(Model(), data, data)
    print("left:", [each for each in trainer.callbacks if "memcallbacks" in type(each).__module__])
"""


def stages(place, **where):
    return "".join(stage[0] for stage in memcallbacks.load(place).steps(**where).stage)


def test_lightning_gets_the_callback_for_the_fit():
    write(LIGHTNING.format(package="pytorch_lightning", options=""))
    printed = run("train.py").stdout
    assert "left: []" in printed and printed.count("Peak: ") == 1
    assert stages("lightning_logs/version_0") == "ss" + 6 * "t" + 6 * "v"
    assert not Path("memory_logs").exists()


@pytest.mark.parametrize(
    "options",
    [
        "callbacks=__import__('memcallbacks').MemoryTrackerCallback(dirpath='own')",
        "strategy='ddp', devices=2",
        "strategy='ddp_spawn', devices=2",
    ],
)
def test_lightning_stops_cleanly(options):
    import lightning

    write(LIGHTNING.format(package="lightning.pytorch", options=options))
    printed = run("--steps", "2", "--dirpath", "out", "train.py").stdout
    assert "left:" not in printed and printed.count("Peak: ") == 1
    assert "logger: failed" not in printed or lightning.__version__.startswith("2.2.")
    ranks = range(2 if "ddp" in options else 1)
    assert memcallbacks.load("out").status == dict.fromkeys(ranks, "finished")
    assert [stages("out", global_rank=rank) for rank in ranks] == ["sstt" for _ in ranks]


def test_fastai_keeps_its_table_and_exports_nothing_of_ours():
    write("""
        from fastai.basics import *

        set_seed(0)
        items = Datasets([torch.ones(8)] * 8, [[noop], [noop]], splits=[range(4), range(4, 8)])
        data = items.dataloaders(bs=2, num_workers=0, device="cpu")
        learn = Learner(data, nn.Linear(8, 8), loss_func=MSELossFlat())
        learn.fit(1)
        learn.fit(1)
        learn.export()
        print("result:", learn.recorder.values, b"memcallbacks" in Path("export.pkl").read_bytes())
    """)
    results = [
        each.stdout.partition("result:")[2] for each in (run("train.py"), execute(sys.executable, "train.py"))
    ]
    assert results[0].startswith(results[1]) and "False" in results[1]
    assert stages("memory_logs") == "ttvvttvv"


def test_fastai_1_gets_the_callback():
    write("""
        from fastai.basics import *

        items = TensorDataset(torch.ones(8, 8), torch.ones(8, 1))
        data = DataBunch.create(items, items, bs=2, num_workers=0, device=torch.device("cpu"))
        learn = Learner(data, nn.Linear(8, 1), loss_func=nn.MSELoss())
        learn.fit(1)
        print("result:", learn.recorder.names, learn.recorder.metrics)
        learn.fit(1)
    """)
    printed = run("--steps", "5", "train.py", PYTHONPATH=f"{ROOT / '.fastai1'}:{ROOT}").stdout
    assert "result: ['epoch', 'train_loss', 'valid_loss', 'time'] []" in printed
    assert stages("memory_logs") == "ttttvvvvt"


HUGGING_FACE = """
import torch, transformers

config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
rows = [dict.fromkeys(["input_ids", "labels"], torch.ones(16, dtype=torch.long))] * 64
arguments = transformers.TrainingArguments(
    "output", per_device_train_batch_size=2, gradient_accumulation_steps=4, save_steps=1, report_to=[]
)
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
"""


def test_hugging_face_stops_after_so_many_micro_batches():
    write(HUGGING_FACE)
    run("--steps", "6", "--dirpath", "out", "train.py", CUDA_VISIBLE_DEVICES="")
    assert stages("out") == "tttttt"
    assert set(memcallbacks.load("out").steps().batch_shape) == {(2, 16)}
    assert [path.name for path in Path("output").iterdir()] == ["checkpoint-1"]
