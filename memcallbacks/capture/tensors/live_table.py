"""The table of the tensors that are alive right now."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from torch import nn

from memcallbacks.capture import ranks
from memcallbacks.capture.tensors.models import Named, TrackedModels, describe_all
from memcallbacks.capture.tensors.scan import all_tensors, describe, instances
from memcallbacks.capture.torch_private import node_of
from memcallbacks.events.model import Category, TensorInfo
from memcallbacks.store.run_data import to_frame
from memcallbacks.store.schema import log_table

COLUMNS = ["global_rank", "device", "size_bytes", "category", "tensor", "tensor_shape", "dtype", "module"]


def everything() -> tuple[list[nn.Module], list[Any]]:
    """All the models and optimizers in the process."""
    found = instances(nn.Module, torch.optim.Optimizer)
    # A module that is being built, or whose constructor failed, has no `_modules`.
    modules = [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)]
    children = {id(child) for module in modules for child in module.children()}
    return (
        [each for each in modules if id(each) not in children and next(each.parameters(), None) is not None],
        [each for each in found if not isinstance(each, nn.Module)],
    )


def live_storages(
    tracked: TrackedModels, extra: Iterable[Named] = (), graphed: Category = "other"
) -> list[TensorInfo]:
    """Each storage that Python can reach, largest first. Unnamed ones with a graph are `graphed`."""
    with torch._C.DisableTorchFunction():
        others = [info for t in all_tensors() for info in describe(0, t, graphed if node_of(t) else "other")]
    storages: dict[tuple[str, int], TensorInfo] = {}
    for seen in (*describe_all([*tracked.named_tensors(), *extra]), *others):
        storages.setdefault((seen.device, seen.address), seen)
    return sorted(storages.values(), key=lambda seen: -seen.size)


def storage_table(storages: list[TensorInfo]) -> pd.DataFrame:
    rank = ranks.current()
    rows = ((rank, s.device, s.size, s.category, s.name, s.shape, s.dtype, s.module) for s in storages)
    table = log_table("storages", [dict(zip(COLUMNS, row, strict=True)) for row in rows])
    return to_frame(table.select(COLUMNS))
