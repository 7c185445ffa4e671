"""The table of the tensors that are alive right now."""

from typing import Any

import pandas as pd
import torch
from torch import nn

from memcallbacks.capture import ranks
from memcallbacks.capture.tensors.models import Subjects
from memcallbacks.capture.tensors.scan import all_tensors, instances, sight
from memcallbacks.events.model import Sighting
from memcallbacks.store.run_data import to_frame
from memcallbacks.store.schema import log_table

COLUMNS = ["global_rank", "device", "size_bytes", "category", "tensor", "tensor_shape", "dtype", "module"]


def everything() -> tuple[list[nn.Module], list[Any]]:
    """All the models and optimizers in the process."""
    found = instances((nn.Module, torch.optim.Optimizer))
    # A module that is being built, or whose constructor failed, has no `_modules`.
    modules = [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)]
    children = {id(child) for module in modules for child in module.children()}
    return (
        [each for each in modules if id(each) not in children and next(each.parameters(), None) is not None],
        [each for each in found if not isinstance(each, nn.Module)],
    )


def live_storages(subjects: Subjects) -> list[Sighting]:
    """One sighting per storage, largest first. It scans the heap."""
    storages: dict[tuple[str, int], Sighting] = {}
    others = (seen for tensor in all_tensors() for seen in sight(0, tensor, "other"))
    for seen in (*subjects.sightings(), *others):
        storages.setdefault((seen.device, seen.address), seen)
    return sorted(storages.values(), key=lambda seen: -seen.size)


def live_table(subjects: Subjects, device: str | None) -> pd.DataFrame:
    rank = ranks.current()
    rows = [
        dict(
            zip(
                COLUMNS, (rank, s.device, s.size, s.category, s.name, s.shape, s.dtype, s.module), strict=True
            )
        )
        for s in live_storages(subjects)
        if device in (None, s.device)
    ]
    return to_frame(log_table("storages", rows).select(COLUMNS))
