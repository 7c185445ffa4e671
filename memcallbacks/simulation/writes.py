"""Switches off checkpoints, uploads and experiment loggers, which would get the simulation's garbage."""

import fnmatch
import io
import os
import re
import sys
from collections.abc import Callable
from enum import Enum
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from memcallbacks.capture.patch import intercept
from memcallbacks.simulation.stand_ins import Call, StandIns, has_checkpoint_name, is_path, unguarded

_HUB_WRITES = (
    "create_* upload_* preupload_* add_* update_* *delete_* move_* merge_* duplicate_* copy_files "
    "super_squash_history batch_bucket_files"
)
_REGISTRY_WRITES = ("create", "set", "update", "rename", "copy", "transition", "delete")
_MOST_SAFETENSORS_BYTES = 2**30


def switch_off_writes(scratch: str) -> None:
    """Keep this process from saving, uploading and logging. Call it before the script imports anything.

    What the script may read back goes to the folder `scratch`, which all the processes of a job share.
    """
    files = StandIns(os.path.join(scratch, "stand-ins"))
    files.guard()
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    os.environ["NEPTUNE_DATA_DIRECTORY"] = os.path.join(scratch, "neptune")
    os.environ["CLEARML_OFFLINE_MODE"] = "1"
    os.environ["CLEARML_CACHE_DIR"] = os.path.join(scratch, "clearml")
    for modules, names, around in _rules(files, scratch):
        for module, name in product(modules.split(), names.split()):
            wrapt.register_post_import_hook(partial(_wrap, name, around), module)


def _rules(files: StandIns, scratch: str) -> list[tuple[str, str, Call]]:
    """Modules, patterns of names in them, and what takes those calls.

    Each module is the one that defines the name, so that no other has imported the name yet.
    """

    def under(packages: str, modules: str) -> str:
        return " ".join(map(".".join, product(packages.split(), modules.split())))

    fabric = partial(under, "lightning.fabric lightning_fabric")
    lightning = partial(under, "lightning.pytorch pytorch_lightning")
    hub_client = " ".join(f"{name} HfApi.{name}" for name in _HUB_WRITES.split())
    pretrained = " ".join(
        [
            under("transformers", "modeling_utils configuration_utils generation.configuration_utils"),
            under("transformers", "tokenization_utils_base processing_utils feature_extraction_utils"),
            under("transformers", "image_processing_base video_processing_utils"),
            under("diffusers", "models.modeling_utils pipelines.pipeline_utils configuration_utils"),
            "peft.peft_model peft.config huggingface_hub.hub_mixin",
        ]
    )
    divert = partial(_divert_file, files)
    mlflow_store = Path(scratch, "mlflow").absolute().as_uri()

    def skip_folder(keyword: str) -> Call:
        return lambda _, *args, **kwargs: _change(1, keyword, files.divert_folder)(_NOTHING, *args, **kwargs)

    return [
        # Downloads have real values, and are worth keeping.
        ("torch.hub", "download_url_to_file _get_cache_or_reload", unguarded),
        ("huggingface_hub.file_download", "hf_hub_download", unguarded),
        ("urllib.request", "urlretrieve", unguarded),
        ("tarfile zipfile", "*File.extract *File.extractall", unguarded),
        # Files go to stand-ins, from which they can be loaded.
        ("torch.serialization torch.jit._serialization torch.export", "save", _change(1, "f", divert)),
        ("torch.serialization torch.jit._serialization torch.export", "load", _change(0, "f", files.find)),
        (
            "torch.serialization",
            "_open_zipfile_writer_file.__enter__",
            lambda call, file: _Sparse(call(file)),
        ),
        ("torch.jit._script", "RecursiveScriptModule.save", _change(1, "f", divert)),
        ("torch.onnx", "export", _change(2, "f", divert)),
        ("torch.onnx", "ONNXProgram.save", _change(1, "destination", divert)),
        ("safetensors.torch", "save_file", _change(0, "tensors", _unless_large)),
        ("safetensors.torch", "save_file", _change(1, "filename", divert)),
        ("safetensors.torch", "load_file", _change(0, "filename", files.find)),
        ("fsspec.spec", "AbstractFileSystem.open", partial(_open_remote, files)),
        (fabric("utilities.cloud_io"), "_atomic_save", _save_directly),
        # Checkpoints that are folders are not saved at all.
        ("torch.distributed.checkpoint.state_dict_saver", "save* async_save", skip_folder("checkpoint_id")),
        (fabric("plugins.io.torch_io"), "TorchCheckpointIO.remove_checkpoint", _NOTHING),
        (pretrained, "*.save_pretrained *.save_config", skip_folder("save_directory")),
        (under("diffusers.loaders", "lora_base peft"), "*.write_lora_layers *.save_lora_adapter", _NOTHING),
        ("transformers.trainer", "Trainer.__init__", _without_checkpoints),
        ("transformers.trainer", "Trainer.save_model", skip_folder("output_dir")),
        ("transformers.trainer", "Trainer.save_state Trainer.save_metrics Trainer.init_hf_repo", _NOTHING),
        ("transformers.trainer_callback", "CallbackHandler.on_save", _without_telling_callbacks),
        ("accelerate.accelerator", "Accelerator.save_state", skip_folder("output_dir")),
        ("accelerate.accelerator", "Accelerator.save_model", _NOTHING),
        ("deepspeed.runtime.engine", "*.save_checkpoint *.save_16bit_model", skip_folder("save_dir")),
        # Uploads.
        ("huggingface_hub.hf_api", hub_client, _NOTHING),
        (under("transformers", "trainer utils.hub modeling_utils"), "*.push_to_hub", _NOTHING),
        ("huggingface_hub.hub_mixin diffusers.utils.hub_utils", "*.push_to_hub", _NOTHING),
        # Loggers stay alive where they can, since scripts reach into them.
        ("torch.utils.tensorboard.writer", "FileWriter.__init__", _change(1, "log_dir", files.divert_folder)),
        ("tensorboardX.writer", "FileWriter.__init__", _change(1, "logdir", files.divert_folder)),
        (
            fabric("loggers.csv_logs"),
            "_ExperimentWriter.__init__",
            _change(1, "log_dir", files.divert_folder),
        ),
        (lightning("loggers.tensorboard"), "TensorBoardLogger.save", _NOTHING),
        (lightning("cli"), "SaveConfigCallback.setup", _NOTHING),
        ("fastai.callback.progress", "CSVLogger.before_fit", partial(_divert_history, files)),
        (
            "transformers.integrations.integration_utils",
            "get_reporting_integration_callbacks",
            _only_harmless,
        ),
        ("accelerate.tracking", "filter_trackers", _only_harmless),
        ("accelerate.tracking", "TensorBoardTracker.store_init_configuration", _NOTHING),
        ("wandb", "init", _force(mode="disabled")),
        ("wandb", "login sweep agent", _NOTHING),
        (
            "mlflow.tracking._tracking_service.registry",
            "TrackingStoreRegistry.get_store",
            lambda call, registry, *_, **__: call(registry, mlflow_store),
        ),
        ("mlflow.store.tracking.file_store", "FileStore._get_run_info", _any_run),
        ("mlflow.store.tracking.file_store", "FileStore.get_experiment", _any_experiment),
        ("mlflow.tracking._tracking_service.client", "*.log_* *.set_t* *.update_run", _NOTHING),
        ("mlflow.tracking.client", " ".join(f"*.{verb}_*model*" for verb in _REGISTRY_WRITES), _NOTHING),
        ("mlflow.tracking._model_registry.fluent", "register_model", _NOTHING),
        ("mlflow.models.model", "Model.log", _NOTHING),
        ("comet_ml", "Experiment.__init__", _force(disabled=True)),
        ("comet_ml", "start", lambda *_, **__: sys.modules["comet_ml"].Experiment(api_key="none")),
        ("comet_ml", "login", _NOTHING),
        ("litlogger", "Experiment init", _NOTHING),
        ("neptune", "Run.__init__", _force(mode="debug")),
        ("trackio", "init log finish", _NOTHING),
    ]


def _wrap(pattern: str, around: Call, module: ModuleType) -> None:
    """Wrap the module's functions that match `name`, or its classes' own that match `Class.name`."""
    classes, _, names = pattern.rpartition(".")
    owners = [vars(module)[name] for name in fnmatch.filter(vars(module), classes)] if classes else [module]
    if "*" in classes:  # an imported class is left to the module that defines it
        owners = [each for each in owners if isinstance(each, type) and each.__module__ == module.__name__]
    for owner in dict.fromkeys(owners):
        for name in fnmatch.filter(vars(owner) if "*" in pattern else dir(owner), names):
            if callable(getattr(owner, name)):
                intercept(owner, name, around)


class _Nothing(str):
    """A call that does nothing, and its result, which passes for a URL, a future, a client or a success."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> "_Nothing":
        return self

    __enter__ = __call__

    def __exit__(self, *error: object) -> None:
        pass

    def __getattr__(self, name: str) -> "_Nothing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self


_NOTHING = _Nothing("simulated")


class _Sparse(wrapt.ObjectProxy):
    """Torch's zip writer, which leaves a hole for a storage of zeros, as all large ones from the GPU are."""

    def write_record(self, name: str, data: Any, size_bytes: int) -> None:
        torch = sys.modules["torch"]
        if size_bytes > 2**20 and isinstance(data, torch.UntypedStorage):
            values = torch.empty(0, dtype=torch.uint8, device="cpu").set_(data)
            if not values.max():
                return self.__wrapped__.write_record_metadata(name, size_bytes)
        return self.__wrapped__.write_record(name, data, size_bytes)


def _change(position: int, keyword: str, change: Callable[[Any], Any]) -> Call:
    """Change one argument of a call, if it is given."""

    def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(keyword) is not None:
            kwargs[keyword] = change(kwargs[keyword])
        elif len(args) > position and args[position] is not None:
            args = (*args[:position], change(args[position]), *args[position + 1 :])
        return call(*args, **kwargs)

    return around


def _force(**forced: Any) -> Call:
    return lambda call, /, *args, **kwargs: call(*args, **kwargs | forced)


def _divert_file(files: StandIns, file: Any) -> Any:
    """The stand-in for a path, or for a file that was just opened. A buffer stays as it is."""
    is_opened = isinstance(file, io.BufferedWriter) and is_path(file.name) and os.path.isfile(file.name)
    if is_opened and not file.tell():
        file = file.name
        os.remove(file)  # it would be left empty
    return files.divert(file) if is_path(file) else file


def _unless_large(tensors: dict[str, Any]) -> dict[str, Any]:
    """Safetensors would copy them all to the host at once, and leave no holes in the file."""
    return tensors if sum(each.nbytes for each in tensors.values()) <= _MOST_SAFETENSORS_BYTES else {}


def _open_remote(
    files: StandIns, call: Call, system: Any, path: Any, mode: str = "rb", *args: Any, **kwargs: Any
) -> Any:
    """Local files come through `open`. A bucket's do not."""
    if "b" in mode and has_checkpoint_name(path) and not getattr(system, "local_file", False):
        url = system.unstrip_protocol(os.fspath(path))
        if "r" not in mode or files.find(url) != url:
            return open(files.divert(url), mode)
    return call(system, path, mode, *args, **kwargs)


def _save_directly(call: Call, checkpoint: Any, filepath: Any) -> None:
    """Lightning would first put the whole file in the host's memory."""
    sys.modules["torch"].save(checkpoint, filepath)


def _without_checkpoints(call: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    call(trainer, *args, **kwargs)
    trainer._save_checkpoint = trainer.create_model_card = _NOTHING  # subclasses, as in TRL, have their own


def _without_telling_callbacks(
    call: Call, handler: Any, args: Any, state: Any, control: Any, **_: Any
) -> Any:
    """They would look for the checkpoint's folder, or make it."""
    control.should_save = False
    return control


def _divert_history(files: StandIns, call: Call, logger: Any) -> Any:
    logger.fname = Path(files.divert(logger.path / logger.fname))
    return call(logger)


def _only_harmless(call: Call, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Of a framework's loggers, the user's own objects and those that other rules switch off.

    The latter have to start: a script may call `wandb.log` once its trainer has called `wandb.init`.
    """
    return [
        logger
        for logger in call(*args, **kwargs)
        if not isinstance(logger, type | Enum | str) or re.search("(?i)tensorboard|wandb|mlflow", str(logger))
    ]


def _any_run(call: Call, store: Any, run_id: str) -> Any:
    """A new run for one that the script resumes, since the scratch store does not have it."""
    try:
        return call(store, run_id)
    except sys.modules["mlflow"].MlflowException:
        experiment = store.get_experiment(os.environ.get("MLFLOW_EXPERIMENT_ID"))
        return store.create_run(experiment.experiment_id, "", 0, [], None).info


def _any_experiment(call: Call, store: Any, experiment_id: str) -> Any:
    """The default experiment for one that the scratch store does not have."""
    try:
        return call(store, experiment_id)
    except sys.modules["mlflow"].MlflowException:
        return call(store, store.DEFAULT_EXPERIMENT_ID)
