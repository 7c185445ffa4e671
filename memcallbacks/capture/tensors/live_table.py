"""The table of the tensors that are alive right now."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import torch
from torch import nn

from memcallbacks.capture import ranks
from memcallbacks.capture.objects import is_a
from memcallbacks.capture.tensors.models import TrackedModels, describe_all
from memcallbacks.capture.tensors.scan import instances, scan
from memcallbacks.capture.tensors.storages import describe
from memcallbacks.capture.tensors.wrappers import roots_among
from memcallbacks.capture.torch_private import node_of
from memcallbacks.events.model import Category, TensorInfo
from memcallbacks.store.run_data import to_frame
from memcallbacks.store.schema import log_table

COLUMNS = "global_rank device size_bytes category tensor tensor_shape dtype module holder".split()  # noqa: SIM905


def everything() -> tuple[list[nn.Module], list[Any]]:
    """All the models and optimizers in the process."""
    found = instances(nn.Module, torch.optim.Optimizer)
    return roots_among(found), [each for each in found if not is_a(each, nn.Module)]


def live_storages(tracked: TrackedModels, graphed: Category = "other") -> list[TensorInfo]:
    """Each storage that Python can reach, largest first. Unnamed ones with a graph are `graphed`."""
    with torch._C.DisableTorchFunction():
        others = [info for t in scan().tensors for info in describe(0, t, graphed if node_of(t) else "other")]
    alive = {seen[1:6] for seen in others}
    batch = (seen for seen in tracked.batch if seen[1:6] in alive)
    storages: dict[tuple[str, int], TensorInfo] = {}
    for seen in (*describe_all(tracked.named_tensors()), *batch, *others):
        storages.setdefault((seen.device, seen.address), seen)
    return sorted(_without_overlaps(storages.values()), key=lambda seen: -seen.size)


def _without_overlaps(storages: Iterable[TensorInfo]) -> list[TensorInfo]:
    """Storages that overlap, such as windows on one NumPy array, as one."""
    merged: list[TensorInfo] = []
    for seen in sorted(storages, key=lambda seen: (seen.device, seen.address)):
        last = merged[-1] if merged else None
        if last is None or last.device != seen.device or last.address + last.size <= seen.address:
            merged.append(seen)
        elif (size := seen.address + seen.size - last.address) > last.size:
            merged[-1] = last._replace(size=size, shape=None)
    return merged


def storage_table(storages: list[TensorInfo], holders: Mapping[tuple[str, int], str]) -> pd.DataFrame:
    """`holders` has their names by device and address."""
    rank = ranks.current()
    rows = (
        (rank, s.device, s.size, s.category, s.name, s.shape, s.dtype, s.module, holders.get(s[1:3]))
        for s in storages
    )
    table = log_table("storages", [dict(zip(COLUMNS, row, strict=True)) for row in rows])
    return to_frame(table.select(COLUMNS))
