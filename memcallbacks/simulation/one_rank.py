"""Lets one process play rank 0 of a job whose other ranks do not exist."""

import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from memcallbacks.capture.patch import intercept


class OneRank:
    """From now on, no process group waits for a peer. `world_size` is that of the last one, if any."""

    def __init__(self) -> None:
        self.world_size: int | None = None
        register_post_import_hook(self._meet_groups, "torch.distributed.distributed_c10d")
        register_post_import_hook(_skip_comparing, "torch.distributed.utils")
        register_post_import_hook(_spawn_one, "torch.multiprocessing.spawn")

    def _meet_groups(self, c10d: ModuleType) -> None:
        def around_start(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            import torch.testing._internal.distributed.fake_pg  # it registers the back end

            from memcallbacks.capture import ranks

            given = inspect.signature(start).bind(*args, **kwargs).arguments
            size = max(given.get("world_size", -1), 0) or int(os.environ.get("WORLD_SIZE", 1))
            given |= {
                "init_method": None,
                "store": torch.distributed.HashStore(),
                "rank": 0,
                "world_size": size,
            }
            ranks.is_alone, self.world_size = True, size
            start(**given)
            # Subgroups of a bound group are split off, and only the other ranks could tell their sizes.
            c10d._get_default_group().bound_device_id = None

        def around_group(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(make).bind(*args, **kwargs)
            if call.arguments["backend"] not in ("nccl", "fake"):  # gloo would connect to its peers
                call.arguments["backend"] = c10d.Backend("cpu:fake,cuda:nccl")
            return make(*call.args, **call.kwargs)

        intercept(c10d, "init_process_group", around_start)
        intercept(c10d, "_new_process_group_helper", around_group)
        for name in ("all_gather_object", "gather_object"):
            intercept(c10d, name, _gather_own)


def _gather_own(gather: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Every rank seems to send this one's object. Newer torch would find its size with a kernel."""
    given = inspect.signature(gather).bind(*args, **kwargs).arguments
    if gathered := given.get("object_list") or given.get("object_gather_list"):
        gathered[:] = [given["obj"]] * len(gathered)


def _skip_comparing(module: ModuleType) -> None:
    """DDP compares its parameters with the other ranks', from which newer torch would receive zeros."""
    intercept(module, "_verify_param_shape_across_processes", lambda *_, **__: None)


def _spawn_one(module: ModuleType) -> None:
    def around(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return start(**inspect.signature(start).bind(*args, **kwargs).arguments | {"nprocs": 1})

    intercept(module, "start_processes", around)
