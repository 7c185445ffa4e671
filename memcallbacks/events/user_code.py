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
    *("transformers", "accelerate", "diffusers", "peft", "timm", "deepspeed", "einops", "tqdm"),
    *("IPython", "ipykernel", "tornado", "traitlets", "_pytest", "pluggy", "typing_extensions"),
}
_LIBRARY_PARTS = ("site-packages/", "dist-packages/", "torchinductor_", "/lib/python3")
_PACKAGE = Path(__file__).parents[1]
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "torchinductor_")
_TYPED_IN = ("<stdin", "<ipython-input", "<python-input")


@lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    path = path.replace("\\", "/")
    if path.startswith("<"):
        return path.startswith(("<stdin", "<ipython-input", "<python-input"))
    top = path.partition("/")[0].removesuffix(".py")
    return path.endswith(".py") and top not in _LIBRARIES and not any(f in path for f in _LIBRARY_PARTS)


@cache
def user_path(file_name: str) -> str | None:
    """The full path of a file of the user's own, else None. Torch's tracer cuts import roots off names."""
    if file_name.startswith("<"):
        typed_in = file_name.startswith(_TYPED_IN) or (file_name == "<string>" and sys.argv[:1] == ["-c"])
        return file_name if typed_in else None
    roots = [*sys.path, *site.getsitepackages(), str(_PACKAGE.parent)]
    candidates = (Path(root, file_name).absolute() for root in roots)
    path = next((candidate for candidate in candidates if os.path.exists(candidate)), Path(file_name))
    is_library = (
        any(part.startswith(_LIBRARY_FOLDERS) for part in path.parts)
        or path.is_relative_to(_PACKAGE)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or file_name.startswith(("torch/", "torch\\"))
    )
    return None if is_library else str(path)
