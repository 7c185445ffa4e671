"""Tells the user's code from libraries in a Python frame from another machine."""

import sys
from functools import lru_cache

# The profiler cuts import roots off paths, so an installed library can be known only by its name.
_LIBRARIES = frozenset(sys.stdlib_module_names) | {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "functorch", "triton", "numpy", "memcallbacks"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "fastai", "fastcore"),
    *("transformers", "accelerate", "diffusers", "peft", "timm", "deepspeed", "einops", "tqdm"),
    *("IPython", "ipykernel", "tornado", "traitlets", "_pytest", "pluggy", "typing_extensions"),
}
_LIBRARY_FOLDERS = ("site-packages/", "dist-packages/", "torchinductor_", "/lib/python3")


@lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    path = path.replace("\\", "/")
    if path.startswith("<"):
        return path.startswith(("<stdin", "<ipython-input", "<python-input"))
    top = path.partition("/")[0].removesuffix(".py")
    return path.endswith(".py") and top not in _LIBRARIES and not any(f in path for f in _LIBRARY_FOLDERS)
