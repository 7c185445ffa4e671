"""How the model and its optimizer are set up, so that advice leaves out what is in use."""

import os
from collections import Counter
from dataclasses import replace

import torch

from memcallbacks.capture.tensors.models import TrackedModels
from memcallbacks.capture.tensors.storages import describe
from memcallbacks.store.notes import Oom
from memcallbacks.watchers.setup import state_copies


def with_settings(note: Oom, tracked: TrackedModels) -> Oom:
    config = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    note = replace(note, is_expandable="expandable_segments:True" in config.replace(" ", ""))
    optimizers = tracked.optimizers
    states = {
        id(parameter): state_copies(optimizer)
        for optimizer in optimizers
        for group in getattr(optimizer, "param_groups", ())
        for parameter in group["params"]
    }
    by_bits, seen, trained, state = Counter[int](), set(), 0, 0
    for tensor, category, *_ in tracked.named_tensors():
        for part in describe(0, tensor) if category == "parameter" else ():
            is_here = part.device.startswith(str(note.device))
            if (is_here or note.moved_bytes is not None) and (part.device, part.address) not in seen:
                seen.add((part.device, part.address))
                with torch._C.DisableTorchFunction():
                    by_bits[8 * tensor.dtype.itemsize] += part.size
                    is_trained = tensor.requires_grad and (id(tensor) in states or not optimizers)
                trained += part.size * is_trained
                state += part.size * is_trained * states.get(id(tensor), 0)
    if not by_bits:
        return note
    note = replace(note, weight_bits=by_bits.most_common(1)[0][0], trained_bytes=trained)
    trains = optimizers and note.stage == "train"
    return replace(note, state_bytes=by_bits.total() + trained + state) if trains else note


def untried_options(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    """The arguments that would lower an optimizer's temporaries, of those that it takes and does not have."""
    group = max(optimizer.param_groups, key=lambda each: len(each["params"]))
    if group.get("fused"):
        return ()
    with torch._C.DisableTorchFunction():
        is_default = not all(parameter.is_cpu for parameter in group["params"])
    is_foreach = "foreach" in group and (is_default if group["foreach"] is None else group["foreach"])
    return ("foreach=False",) * bool(is_foreach) + ("fused=True",) * ("fused" in group)
