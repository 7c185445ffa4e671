"""`memcallbacks run --gpu`. Each script runs on the simulated GPU, whatever this machine has."""

import json
import math
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

import memcallbacks
from memcallbacks import simulation
from memcallbacks.cli import main
from memcallbacks.simulation.cards import CARDS
from tests.launch.commands import run, write
from tests.support import MIB, ROOT

pytestmark = pytest.mark.skipif(bool(simulation.missing()), reason=str(simulation.missing()))

GIB = 1024 * MIB
LLAMA_WEIGHTS = 2 * 32000 * 4096 + 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008) + 65 * 4096
# Each layer has a GiB of weights, and is made on the CPU.
LAYERS = """
import os, torch

def layers(count):
    return torch.nn.Sequential(*(torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(count)))

def train(model, accumulate=1):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(1, 10**6):
        loss = model(torch.ones(1, 2**14, device="cuda")).sum()
        loss.backward()
        print(f"{loss:.1f}", loss, loss.item(), float(loss.detach()))
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


def ask(gpu, *arguments, **options):
    """What is printed, on one line."""
    result = run("--gpu", gpu, "--dirpath", "out", *arguments, "train.py", **options)
    assert result.stderr.count("are switched off") == 1
    return " ".join(f"{result.stdout} {result.stderr}".split())


def highest_rss():
    """Of the whole script, with its set-up."""
    return pd.read_parquet("out/rank0/fits").rss_peak_bytes.max()


def held(category, **where):
    table = memcallbacks.load("out").breakdown(**where)
    return table.set_index("category").size_bytes[category]


def test_a_script_that_fits(capsys):
    write(
        LAYERS
        + "model = layers(4).half().to(torch.float32).cuda()\ntorch.save(model, 'model.pt')\ntrain(model, 4)"
    )
    printed, found = ask("l4"), memcallbacks.load("out")
    assert len(found.steps()) == 8  # two updates
    # Weights, gradients, two moments, and one layer's new gradient before it is added.
    assert 17 * GIB < found.peak().peak_bytes < 17 * GIB + 32 * MIB
    # cuBLAS's workspaces differ between releases of torch, and fill one segment of 20 MiB.
    assert re.search(r"It fits on l4. The peak is 17.0[12] GiB, with 17.02 GiB reserved", printed)
    room = CARDS["l4"].capacity_bytes - 240 * MIB - (17 * GIB + 22 * MIB)  # and two segments for small blocks
    assert f"The room left is {room / GIB:.2f} GiB of 22.03 GiB" in printed
    assert "lower bound" not in printed and "another path" not in printed
    assert highest_rss() < 2 * GIB
    assert not Path("model.pt").exists()

    assert found.simulated == "l4" and found.summary().startswith("Simulated on l4")
    assert "Simulated on l4" in found.to_html("page.html").read_text("utf-8")
    assert main(["check", "out", "--max-peak", "18GiB"]) == 0
    assert "Simulated on l4" in capsys.readouterr().out
    for command in (["summary"], ["check", "--no-leaks"]):
        main([*command, "out", "--json"])
        assert json.loads(capsys.readouterr().out)["simulated"] == "l4"


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("train(layers(4).cuda())", r"Out of memory on cuda:0 in step 0 \(train\), during optimizer"),
        ("train(layers(16).cuda())", "while moving a model of 16.00 GiB"),
        (
            "model = layers(1).cuda()\nfor _ in range(9):\n"
            "    try: model(torch.ones(2**18, 2**14, device='cuda') if _ else torch.ones(2**14).cuda())\n"
            "    except torch.OutOfMemoryError: pass",
            "Memory ran out 8 times, and the script went on",
        ),
    ],
    ids=["in a step", "in set-up", "caught"],
)
def test_a_script_that_does_not_fit(code, told):
    write(LAYERS + code)
    printed = ask("t4", status=1)
    assert "It does not fit on t4." in printed and len(re.findall(told, printed)) == 1
    found = memcallbacks.load("out")
    assert ("script went on" in found.summary()) == (found.oom is None)


def test_lower_bounds_and_other_paths_have_their_lines(capsys):
    write("""\
        import torch
        model = torch.nn.Conv2d(3, 8, 3).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(9):
            outputs = model(torch.ones(1, 3, 8, 8).cuda())
            loss = outputs[outputs > 0].sum()
            loss.backward()
            if loss > 1: continue
            value = loss.item()
            logged = loss.item()
            if value < 1: optimizer.step()

            class Tagged(torch.Tensor):
                @classmethod
                def __torch_function__(cls, *call):
                    return super().__torch_function__(*call)

            print(loss.as_subclass(Tagged).item())
    """)
    printed = ask("l4", "--steps", "1")
    assert "lower bound: a real card adds cuDNN's or cuFFT's workspace at train.py:5." in printed
    assert "code acts on one at train.py:6, train.py:8, train.py:9." in printed
    assert "stopped before an optimizer's second update" in printed
    assert not memcallbacks.load("out").peak().exact
    assert main(["check", "out", "--max-peak", "1GiB"]) == 1
    assert "train.py:5" in capsys.readouterr().out


RANK = (
    LAYERS
    + """
from torch.distributed import fsdp

def work(rank, how):
    options = {"init_method": "tcp://127.0.0.1:1", "rank": rank, "world_size": 8} if how == "spawn" else {}
    torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", rank), **options)
    torch.distributed.barrier(torch.distributed.new_group(backend="gloo"))
    torch.distributed.all_gather_object(everyones := [None] * 8, "settings")
    torch.distributed.gather_object(7, ours := [None] * 8)
    assert (everyones, ours) == (["settings"] * 8, [7] * 8)
    model = layers(2).cuda()
    if how == "fsdp2":
        for layer in model:
            fsdp.fully_shard(layer)
    wrappers = {"fsdp1": fsdp.FullyShardedDataParallel, "fsdp2": fsdp.fully_shard}
    train(wrappers.get(how, torch.nn.parallel.DistributedDataParallel)(model))

if __name__ == "__main__" and HOW == "spawn":
    torch.multiprocessing.spawn(work, ("spawn",), torch.cuda.device_count())
elif __name__ == "__main__":
    work(int(os.environ["LOCAL_RANK"]), HOW)
"""
)


@pytest.mark.parametrize(("how", "share"), [("ddp", 1), ("spawn", 1), ("fsdp1", 1 / 8), ("fsdp2", 1 / 8)])
def test_one_rank_of_eight(how, share):
    write(RANK.replace("HOW", repr(how)))
    printed = ask("a100-80gbx8")
    assert "rank 0 of 8" in printed and re.search(r"NCCL's buffers at train.py:\d+", printed)
    assert "another path" not in printed
    assert memcallbacks.load("out").missing_ranks == []
    assert 0 <= held("optimizer", step=2, at="end") - 2 * 2 * GIB * share < MIB


def test_hugging_faces_trainer_shards_a_7b_llama():
    write("""
        import torch, transformers

        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
        rows = [dict.fromkeys(["input_ids", "labels"], torch.ones(n, dtype=torch.long)) for n in range(9, 99)]
        options = dict(per_device_train_batch_size=1, bf16=True, save_steps=1, fsdp="full_shard auto_wrap")
        arguments = transformers.TrainingArguments("saved", **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    """)
    printed = ask("h100-80gbx8")
    assert re.search(r"5 train steps, on batches of changing size. The highest was \[1, \d+\]", printed)
    state = memcallbacks.load("out").tensors("end", step=2).query("category == 'optimizer'")
    assert sum(map(math.prod, state[state.tensor.str.endswith("exp_avg")].tensor_shape)) == LLAMA_WEIGHTS / 8
    assert highest_rss() < 3e9 and list(Path("saved").glob("*")) == []


def test_eight_devices_for_a_script_with_no_process_group():
    write(
        "import torch\nkept = [torch.empty(n + 1, 2**28, device=n) for n in range(torch.cuda.device_count())]"
    )
    printed = ask("rtx4090x8")
    assert "The peak is 8.00 GiB on cuda:7, the fullest of 8" in printed and "rank 0" not in printed


def test_lightning_resumes_a_real_run_and_leaves_it_alone():
    write("""
        import lightning, torch
        from memcallbacks import MemoryTrackerCallback

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 8)

            def training_step(self, batch):
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        def fit(epochs, checkpoint=None, **options):
            saver = lightning.pytorch.callbacks.ModelCheckpoint("work", "it")
            options["callbacks"] = [MemoryTrackerCallback(dirpath="work/run"), saver]
            trainer = lightning.Trainer(max_epochs=epochs, default_root_dir="work", **options)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 8)), ckpt_path=checkpoint)

        if __name__ == "__main__":
            fit(9, "work/it.ckpt")
    """)
    runpy.run_path("train.py")["fit"](1, accelerator="cpu")

    def files():
        return {path: path.read_bytes() for path in Path("work").rglob("*") if path.is_file()}

    before = files()
    assert "rank 0 of 2" in ask("l4x2")
    assert files() == before
    assert list(memcallbacks.load("out").steps().step) == list(range(5))


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("import torch\ntorch.nn.Linear(8, 8)(torch.ones(8))", "put nothing on the GPU"),
        ("import torch\n1 / torch.ones(1).cuda().sum().item()", "ended with the status 1, and not for lack"),
    ],
)
def test_no_answer_is_neither_yes_nor_no(code, told):
    write(code)
    assert told in ask("l4", status=2)


def test_a_7b_llama_is_answered_in_little_memory():
    write((ROOT / "examples/unedited/llama.py").read_text())
    assert "It fits on a100-80gb." in ask("a100-80gb")
    found = memcallbacks.load("out")
    weights = 2 * LLAMA_WEIGHTS
    assert held("parameter") == held("gradient") == weights
    assert 5 * weights < found.peak().peak_bytes < 5 * weights + 32 * MIB  # two moments, and a square root
    assert highest_rss() < 3e9


def test_a_budget_that_cannot_be_met_is_an_answer():
    write(
        LAYERS
        + """
import memcallbacks
model = layers(2).cuda()
memcallbacks.plan_checkpoints(model, lambda x: model(x).sum(), torch.ones(1, 2**14).cuda(), budget="3GiB")
"""
    )
    assert "It does not fit in its budget on l4. No plan meets the budget of 3.00 GiB" in ask("l4", status=1)


def test_the_script_does_not_start_unless_its_writes_are_off():
    Path("broken").mkdir()
    write("import sys\nsys.modules['memcallbacks.simulation.writes'] = None", "broken/sitecustomize.py")
    write("open('model.pt', 'w')")
    assert "no answer" in ask("l4", status=2, PYTHONPATH=f"broken:{ROOT}")
    assert not Path("model.pt").exists()


def test_the_cards_are_listed(capsys):
    assert main(["run", "--gpu", "list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(CARDS)
