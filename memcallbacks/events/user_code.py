"""Tells the user's own code from libraries."""

import os
import site
import sys
import sysconfig
from functools import cache, lru_cache
from pathlib import Path

# The profiler cuts import roots off paths, so an installed library can be known only by its name.
_LIBRARIES = frozenset(sys.stdlib_module_names) | {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "functorch", "triton", "numpy", "memcallbacks"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "fastai", "fastcore"),
    *("transformers", "accelerate", "diffusers", "peft", "trl", "timm", "deepspeed", "einops", "tqdm"),
    *("IPython", "ipykernel", "tornado", "traitlets", "_pytest", "pluggy", "typing_extensions"),
}
_LIBRARY_FOLDERS = ("site-packages/", "dist-packages/", "torchinductor_", "/lib/python3")
_PACKAGE = Path(__file__).parents[1]
_LIBRARY_ROOTS = tuple(f"{Path(root).as_posix()}/" for root in (_PACKAGE, sysconfig.get_path("stdlib")))
# Parts of paths that tell most libraries, for the recorder, which cannot ask `user_path` in time.
LIBRARY_PARTS = (*_LIBRARY_FOLDERS, *_LIBRARY_ROOTS, "<frozen ", "<eval_with_key>")
_TYPED_IN = ("<stdin", "<ipython-input", "<python-input")


@lru_cache(maxsize=16384)
def is_users(path: str) -> bool:
    """Whether a file is the user's own, judged by its path alone, which may be from another machine."""
    return (path.endswith(".py") or path.startswith("<")) and not _is_library(path)


def _is_library(path: str) -> bool:
    path = path.replace("\\", "/")
    if path.startswith("<"):
        return not path.startswith(_TYPED_IN)
    is_installed = path.startswith(_LIBRARY_ROOTS) or any(folder in path for folder in _LIBRARY_FOLDERS)
    return is_installed or path.partition("/")[0].removesuffix(".py") in _LIBRARIES


@cache
def user_path(file_name: str) -> str | None:
    """The full path of a file of the user's own on this machine, or None for a library's."""
    if file_name == "<string>" and sys.argv[:1] == ["-c"]:
        return file_name
    roots = [*sys.path, *site.getsitepackages(), str(_PACKAGE.parent)]
    candidates = (str(Path(root, file_name).absolute()) for root in roots)
    path = next(filter(os.path.exists, candidates), file_name)
    return None if _is_library(path) or file_name.startswith(("torch/", "torch\\")) else path
