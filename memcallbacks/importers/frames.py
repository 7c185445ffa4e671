"""What a Python frame from another machine tells: whose code it is, and which phase it runs in."""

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
_PHASES = {
    "backward": {"torch/autograd/__init__.py": "backward", "torch/utils/checkpoint.py": "recompute"},
    "grad": {"torch/autograd/__init__.py": "backward"},
    "recompute_fn": {"torch/utils/checkpoint.py": "recompute"},
    "wrapper": {"torch/optim/optimizer.py": "optimizer"},
    "zero_grad": {"": "other"},
    "closure": {"": ""},
}


@lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    path = path.replace("\\", "/")
    if path.startswith("<"):
        return path.startswith(("<stdin", "<ipython-input", "<python-input"))
    top = path.partition("/")[0].removesuffix(".py")
    return path.endswith(".py") and top not in _LIBRARIES and not any(f in path for f in _LIBRARY_FOLDERS)


def phase_of(path: str, function: str) -> str | None:
    """The name of the PHASE span that a call of this function stands for, if any."""
    phases = _PHASES.get(function, {})
    return next((phases[end] for end in phases if path.replace("\\", "/").endswith(end)), None)
