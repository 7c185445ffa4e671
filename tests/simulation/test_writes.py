"""Scripts that save and log, each run beside earlier work that must stay as it is."""

import io
import os
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import memcallbacks
from tests.simulation.children import simulated
from tests.support import ROOT, run_python

START = """
import io, os, shutil, sys
from pathlib import Path
from memcallbacks.simulation.writes import switch_off_writes

switch_off_writes(os.path.abspath("scratch"))
assert not {"torch", "numpy", "fsspec"} & set(sys.modules)
os.chdir("work")
"""


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


OLD, WEIGHTS = saved("old"), saved("downloaded")


@pytest.fixture
def server():
    """Stands for the hub and for each logger's service. Any file that it is asked for has `WEIGHTS`."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path}")
            is_file = self.command in ("GET", "HEAD") and self.path.endswith((".pth", ".safetensors"))
            self.send_response(200 if is_file else 400)
            self.send_header("Content-Length", str(len(WEIGHTS) if is_file else 0))
            self.send_header("ETag", '"abc"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            if is_file and self.command == "GET":
                self.wfile.write(WEIGHTS)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", requests=requests)
        http.shutdown()


def contents():
    """All that is in the user's folder: a file's bytes, a link's target, and None for a folder."""
    return {
        str(path.relative_to("work")): (
            os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        )
        for path in Path("work").rglob("*")
    }


def lay_out(names, content=OLD):
    for name in names.split():
        Path("work", name).parent.mkdir(parents=True, exist_ok=True)
        Path("work", name).write_bytes(content)


@pytest.fixture
def changes(server):
    """Runs a script in the user's folder, and returns the paths that it added, changed or removed."""
    for folder in ("work", "scratch"):
        Path(folder).mkdir()
    variables = {
        **dict.fromkeys(["SERVER", "HF_ENDPOINT", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI"], server.url),
        **dict.fromkeys(["HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "DO_NOT_TRACK"], "1"),
        **{name: os.path.abspath(name) for name in ("HF_HOME", "TORCH_HOME", "NETRC")},
        **dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], os.path.abspath("wandb")),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "none",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "online",
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run(code, **more):
        before = contents()
        run_python(START + textwrap.dedent(code), env=variables | more)
        after = contents()
        return {name for name in before | after if before.get(name, 0) != after.get(name, 0)}

    return run


def test_checkpoints_outlive_the_usual_ways_to_replace_them(changes):
    lay_out("model.pt best.pth.tar unnamed epoch-1/state epoch-2/model.pt epoch-3/model.pt")
    lay_out("model.safetensors pytorch_model.bin epoch-1/notes.txt log.txt stale.txt", b"no zip file")
    Path("work/last.ckpt").symlink_to("model.pt")
    Path("work/latest").symlink_to("epoch-2")
    code = """
    import pickle, tempfile
    import fsspec, torch

    def directly(value, path):
        torch.save(value, f=Path(path))

    def opened(value, path):
        with open(file=path, mode="wb") as file:
            torch.save(value, file)

    def by_pathlib(value, path):
        with Path(path).open("wb") as file:
            torch.serialization.save(value, file)

    def replaced(value, path):
        torch.save(value, "partial")
        os.replace("partial", path)

    def moved(value, path):
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
            torch.save(value, file)
        shutil.move(file.name, path)

    def copied(value, path):
        opened(value, "partial")
        shutil.copy2("partial", path)
        Path("partial").unlink()

    def backed_up(value, path):
        if os.path.exists(path):
            Path(path).rename("previous")
        torch.save(value, path)

    def linked(value, path):
        torch.save(value, "target.pt")
        Path(path).unlink(missing_ok=True)
        os.symlink("target.pt", path)

    def by_fsspec(value, path):
        with fsspec.open(path, "wb") as file:
            torch.save(value, file)

    def as_bytes(value, path):
        torch.save(value, buffer := io.BytesIO())
        Path(path).write_bytes(buffer.getvalue())

    def by_descriptor(value, path):
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            torch.save(value, file)

    names = ["model.pt", "best.pth.tar", "unnamed", "last.ckpt", "pytorch_model.bin", "new.pt"]
    assert torch.load("model.pt") == "old"
    ways = [directly, opened, by_pathlib, replaced, moved, copied, backed_up, linked]
    for save in [*ways, by_fsspec, as_bytes, by_descriptor]:
        for name in names + ["new"] * (save in ways):
            save(save.__name__, name)
            assert os.path.getsize(name) and torch.load(name, mmap=True) == save.__name__
            os.remove(name)

    with open("model.safetensors", "ab") as file:
        file.write(b"!")
    assert Path("model.safetensors").read_bytes() == b"no zip file!"
    with fsspec.open("memory://bucket/model.pt", "wb") as file:
        torch.save("remote", file)
    assert not fsspec.filesystem("memory").store
    with fsspec.open("memory://bucket/model.pt") as file:
        assert torch.load(file) == "remote"

    # Folders: a rotation, a link to the newest, and one that is swapped for a new one.
    shutil.rmtree("epoch-1")
    os.mkdir("epoch-1")
    os.remove("epoch-3/model.pt")
    os.rmdir("epoch-3")
    for folder in ("epoch-2", "epoch-4"):
        os.mkdir("staged")
        torch.save("new", "staged/model.pt")
        shutil.rmtree(folder, ignore_errors=True)
        os.rename("staged", folder)
    assert torch.load("epoch-4/model.pt") == "new"
    os.remove("latest")
    os.symlink("epoch-4", "latest")
    os.symlink("epoch-4", "newest")

    assert pickle.loads(pickle.dumps([torch.ones(2), os.remove, open]))[0].tolist() == [1, 1]
    print("more", file=open("log.txt", "w"))
    os.remove("stale.txt")
    os.mkdir("empty")
    shutil.copytree("epoch-2", "copy", symlinks=True)
    """
    assert changes(code) == {"log.txt", "stale.txt", "empty", "copy", "copy/model.pt"}
    assert Path("work/copy/model.pt").read_bytes() == OLD


def test_other_formats_are_not_saved_but_downloads_and_our_runs_are(changes, server):
    lay_out("scripted exported.pt2 model.safetensors sharded/.metadata sharded/__0_0.distcp", b"old")
    code = """
    import tarfile, torch, urllib.request
    import safetensors.torch
    import torch.distributed.checkpoint as dcp
    from memcallbacks import MemoryTracker

    model, batch = torch.nn.Linear(2, 2), torch.ones(2)
    if hasattr(torch.jit, "script"):
        torch.jit.script(model).save("scripted")
        torch.jit.save(torch.jit.trace(model, batch), "traced")
        assert torch.jit.load("traced")(batch).equal(model(batch))
    torch.export.save(torch.export.export(model, (batch,)), "exported.pt2")
    assert torch.export.load("exported.pt2").module()(batch).equal(model(batch))
    safetensors.torch.save_model(model, "model.safetensors")
    assert safetensors.torch.load_file("model.safetensors")["bias"].equal(model.bias)
    safetensors.torch.save_file({"large": torch.empty(2**30 + 1, dtype=torch.uint8)}, "large")
    assert os.path.getsize("large") < 100
    dcp.save(model.state_dict(), checkpoint_id="sharded")
    dcp.async_save(model.state_dict(), checkpoint_id="sharded-2").result()

    url = os.environ["SERVER"]
    assert torch.hub.load_state_dict_from_url(f"{url}/hub.pth", "weights") == "downloaded"
    urllib.request.urlretrieve(f"{url}/plain.pth", "weights/plain.pth")
    with tarfile.open("../archive.tar", "w") as archive:
        archive.add("weights/plain.pth", "unpacked.pth")
    tarfile.open("../archive.tar").extractall("weights")

    with MemoryTracker(model, dirpath="../run") as tracker:
        with tracker.step():
            model(batch).sum().backward()
    """
    assert changes(code) == {"weights", "weights/hub.pth", "weights/plain.pth", "weights/unpacked.pth"}
    assert {path.read_bytes() for path in Path("work/weights").iterdir()} == {WEIGHTS}
    assert len(memcallbacks.load("run").steps(device="cpu")) == 1


@pytest.mark.gpu
def test_a_save_takes_no_gpu_memory_and_little_disk():
    for folder in ("work", "scratch"):
        Path(folder).mkdir()
    code = """
    import json, torch

    state = {"weights": torch.empty(2**28, dtype=torch.uint8, device="cuda"), "data": torch.arange(2**20)}
    torch.save(state, "model.pt")
    peak_bytes, back = torch.cuda.max_memory_allocated(), torch.load("model.pt", map_location="cpu")
    assert back["data"].equal(state["data"]) and back["weights"].shape == (2**28,)
    print(json.dumps([peak_bytes, os.stat("model.pt").st_blocks * 512]))
    """
    peak_bytes, disk_bytes = simulated(START + textwrap.dedent(code))
    assert peak_bytes == 2**28
    assert disk_bytes < 2**24
    assert contents() == {}


def test_lightning(changes, server):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    keep = lightning.pytorch.callbacks.ModelCheckpoint(os.path.abspath("work/kept"), save_last=True)
    lightning.Trainer(max_steps=1, callbacks=keep, logger=False, accelerator="cpu").fit(BoringModel())
    lay_out("logs/fixed/metrics.csv logs/fixed/hparams.yaml logs/fixed/config.yaml", b"old")
    code = """
    from importlib import import_module
    import lightning, torch

    for package in ("lightning.pytorch", "pytorch_lightning"):
        pl, cli = import_module(package), import_module(f"{package}.cli")

        class Model(import_module(f"{package}.demos.boring_classes").BoringModel):
            def on_train_batch_end(self, *_):
                self.log("score", float(self.global_step))
                self.logger.experiment.add_image("image", torch.ones(3, 2, 2))

        options = dict(max_epochs=3, limit_train_batches=2, limit_val_batches=0, log_every_n_steps=1)
        for last in (True, "link"):
            loggers = [
                pl.loggers.TensorBoardLogger(".", "logs"),
                pl.loggers.CSVLogger(".", "logs", "fixed"),
                pl.loggers.WandbLogger(project="project", log_model=True),
                pl.loggers.MLFlowLogger(log_model=True, run_id="b" * 32 if last == "link" else None),
            ]
            keep = pl.callbacks.ModelCheckpoint(
                "kept", save_last=last, monitor="score", mode="max", enable_version_counter=False
            )
            callbacks = [keep, pl.callbacks.LearningRateMonitor()]
            trainer = pl.Trainer(logger=loggers, callbacks=callbacks, **options)
            trainer.fit(Model(), ckpt_path="kept/epoch=0-step=1.ckpt")
            assert trainer.global_step > 3
            trainer.test(ckpt_path="best")
            trainer.save_checkpoint("kept/last.ckpt")

        place = dict(save_dir=".", name="logs", version="fixed")
        logger = {"class_path": "TensorBoardLogger", "init_args": place}
        arguments = {"fit": {"trainer": options | {"logger": logger}}, "subcommand": "fit"}
        cli.LightningCLI(Model, args=arguments, save_config_kwargs={"overwrite": True})

    fabric = lightning.Fabric(loggers=lightning.fabric.loggers.CSVLogger(".", "logs", "fixed"))
    fabric.log("loss", 1)
    fabric.logger.save()
    fabric.save("kept/last.ckpt", {"step": 7})
    assert fabric.load("kept/last.ckpt") == {"step": 7}
    """
    assert changes(code) == set()
    assert server.requests == []


def test_hugging_face(changes, server):
    lay_out("out/checkpoint-1/model.safetensors out/checkpoint-2/model.safetensors", b"old")
    lay_out("out/model-00001-of-00002.safetensors out/config.json out/tokenizer.json out/README.md", b"old")
    lay_out("out/trainer_state.json out/train_results.json out/adapter_config.json", b"old")
    lay_out("project/checkpoints/checkpoint_0/scheduler.bin", b"old")
    code = """
    import accelerate, datasets, huggingface_hub, peft, tokenizers, torch, transformers, trl, wandb

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a", pad_token="b")
    config = transformers.LlamaConfig(
        vocab_size=4, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    data = datasets.Dataset.from_dict({"input_ids": [[0, 1]] * 4, "labels": [[0, 1]] * 4})
    options = dict(
        output_dir="out", max_steps=3, save_steps=1, save_total_limit=1, logging_steps=1, use_cpu=True,
        push_to_hub=True, report_to=["tensorboard", "wandb", "mlflow", "dvclive"],
    )

    class Extra(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            os.makedirs(f"out/checkpoint-{state.global_step}", exist_ok=True)

    common = dict(train_dataset=data, processing_class=tokenizer, callbacks=[Extra()])
    for trainer in [
        transformers.Trainer(model, transformers.TrainingArguments(**options), **common),
        trl.SFTTrainer(model, trl.SFTConfig(**options, bf16=False), **common),
    ]:
        trainer.save_metrics("train", trainer.train().metrics)
        assert trainer.state.global_step == 3
        wandb.log({"loss": 1})
        trainer.save_model()
        trainer.save_state()
        trainer.push_to_hub()
    trainer.save_model("final")
    Path("final/notes.txt").write_text("The folder is there.")

    for each in (model, config, tokenizer, peft.get_peft_model(model, peft.LoraConfig())):
        each.save_pretrained("out")
        each.save_pretrained(save_directory="new", push_to_hub=True)
        each.push_to_hub("user/model")

    rotation = dict(automatic_checkpoint_naming=True, total_limit=1)
    project = accelerate.utils.ProjectConfiguration("project", **rotation)
    accelerator = accelerate.Accelerator(project_config=project, log_with="all")
    accelerator.init_trackers("name", {"rate": 1})
    accelerator.log({"loss": 1}, step=1)
    accelerator.get_tracker("tensorboard", unwrap=True).add_text("text", "text")
    accelerator.save_state()
    accelerator.save_model(model, "out")
    accelerator.end_training()

    name = huggingface_hub.create_repo("user/model").repo_id
    huggingface_hub.upload_folder(repo_id=name, folder_path="out", run_as_future=True).result()
    huggingface_hub.HfApi().upload_file(path_or_fileobj=b"", path_in_repo="file", repo_id="user/model")
    huggingface_hub.delete_repo("user/model")
    huggingface_hub.hf_hub_download("user/model", "model.safetensors")
    """
    assert changes(code) == {"final", "final/notes.txt"}
    assert {*server.requests} == {
        f"{verb} /user/model/resolve/main/model.safetensors" for verb in ("HEAD", "GET")
    }
    assert [path.read_bytes() for path in Path("HF_HOME").rglob("model.safetensors")] == [WEIGHTS]


def test_fastai(changes, server):
    lay_out("models/model.pth export.pkl")
    lay_out("history.csv", b"old")
    code = """
    import wandb
    from fastai.callback.all import CSVLogger, SaveModelCallback
    from fastai.callback.tensorboard import TensorBoardCallback
    from fastai.callback.wandb import WandbCallback
    from fastai.learner import load_learner
    from fastai.test_utils import synth_learner

    wandb.init()
    learn = synth_learner(n_trn=2, n_val=1, path=".")
    type(learn).gather_args = lambda _: {}  # fastai 2.8.12's own fails on fastcore 2
    loggers = [TensorBoardCallback("runs", log_preds=False), WandbCallback(log_preds=False, log_model=True)]
    learn.fit(2, cbs=[SaveModelCallback(), history := CSVLogger(), *loggers])
    assert len(history.fname.read_text().splitlines()) == 3
    learn.save("final")
    type(learn.dls).new_empty = lambda dls: dls  # these data sets cannot be emptied
    learn.export()
    assert load_learner("export.pkl").model.a == learn.model.a
    """
    assert changes(code) == set()
    assert server.requests == []


def test_loggers_that_are_used_directly(changes, server):
    lay_out("runs/first/events.out.tfevents.1 mlruns/0/meta.yaml", b"old")
    code = """
    import mlflow, torch, wandb
    from torch.utils.tensorboard import SummaryWriter

    for folder in ("runs/first", "runs/second", None):
        with SummaryWriter(folder, purge_step=0) as writer:
            writer.add_scalars("losses", {"train": 1})
            writer.add_hparams({"rate": 1}, {"loss": 1})
            writer.add_embedding(torch.ones(2, 2))

    wandb.login()
    with wandb.init(mode="online", config={"rate": 3}, settings=wandb.Settings(init_timeout=5)) as run:
        assert wandb.config.rate == run.config["rate"] == 3
        wandb.log({"loss": 1})
    wandb.agent(wandb.sweep({"method": "grid"}), print)

    for uri in (os.environ["SERVER"], "mlruns"):
        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment(experiment_id="12")
        mlflow.set_experiment("name")
        for run_id in (None, "c" * 32):
            with mlflow.start_run(run_id) as run:
                mlflow.log_metric("loss", 1)
                model = mlflow.pytorch.log_model(torch.nn.Linear(1, 1), name="model")
                mlflow.register_model(model.model_uri, "name")
        client = mlflow.MlflowClient(uri)
        run = client.create_run(client.create_experiment(uri, artifact_location="artifacts"))
        client.log_text(run.info.run_id, "text", "file.txt")
        client.set_registered_model_alias("name", "best", "1")
    """
    assert changes(code) == set()
    assert server.requests == []


@pytest.mark.skipif(not (ROOT / ".deepspeed").exists(), reason="`make test` installs DeepSpeed")
def test_deepspeed(changes):
    lay_out("out/latest out/pytorch_model.bin", b"old")
    code = f"""
    sys.path.append({str(ROOT / ".deepspeed")!r})
    import deepspeed, torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it compiles for a minute
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 2), config=dict(train_batch_size=1))
    assert engine.save_checkpoint("out") and engine.save_16bit_model("out")
    """
    assert changes(code, DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK="0", WORLD_SIZE="1") == set()
