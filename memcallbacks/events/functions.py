"""The library functions whose calls say what is going on."""

from typing import Any

from memcallbacks.events.model import Kind

_COMMUNICATION = (Kind.CATEGORY, "communication")

# By function, and then by a part of its file's path.
_MARKS = {
    "backward": {
        "torch/autograd/__init__.py": (Kind.PHASE, "backward"),
        "torch/utils/checkpoint.py": (Kind.PHASE, "recompute"),
    },
    "grad": {"torch/autograd/__init__.py": (Kind.PHASE, "backward")},
    "wrapper": {"torch/optim/optimizer.py": (Kind.PHASE, "optimizer")},
    "step": dict.fromkeys(("fastai/optimizer.py", "fastai/callback.py"), (Kind.PHASE, "optimizer")),
    "zero_grad": {"": (Kind.PHASE, "other")},
    "closure": {"": (Kind.PHASE, "")},
    "recompute_fn": {"torch/utils/checkpoint.py": (Kind.PHASE, "recompute")},
    # Traces that were exported under release 0.1.0 have the second path.
    "replay": dict.fromkeys(
        ("memcallbacks/planning/recompute/", "memcallbacks/recompute/"), (Kind.PHASE, "recompute")
    ),
    **{
        function: {"torch/distributed/fsdp/": _COMMUNICATION}
        for function in ("_unshard", "_reduce_grad", "unshard", "wait_for_unshard", "foreach_reduce")
    },
}
MARKED_FUNCTIONS = frozenset(_MARKS)


def mark_of(path: str, function: str) -> tuple[Kind, Any] | None:
    """The kind of span that a call of this function stands for, if any, and its phase or category."""
    marks = _MARKS.get(function, {})
    return next((marks[part] for part in marks if part in path.replace("\\", "/")), None)


def phase_of(path: str, function: str) -> str | None:
    mark = mark_of(path, function)
    return mark[1] if mark and mark[0] is Kind.PHASE else None
