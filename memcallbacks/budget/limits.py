"""From a budget as the user wrote it to the bytes that tensors may take on a device."""

import re
from typing import NamedTuple

import psutil
import torch

from memcallbacks.capture.counters.cgroups import memory_limits
from memcallbacks.errors import UsageError
from memcallbacks.units import format_bytes, parse_size

_SHARE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*%\s*", re.ASCII)
_SLACK_SHARE = 0.15  # of the room for tensors that come and go, this much may be lost in gaps between them


class Allowance(NamedTuple):
    """The level that tensors must not exceed, and the one to aim for, which leaves the allocator slack."""

    limit: int
    aim: int
    text: str
    room: int | None = None  # for all that a GPU's allocator holds


class Limit:
    """A budget: a size, or a share of the device."""

    def __init__(self, budget: int | str) -> None:
        match = _SHARE.fullmatch(budget) if isinstance(budget, str) else None
        self.share = float(match[1]) / 100 if match else None
        self.size = None if match else parse_size(budget)
        if not (self.size or 0 < (self.share or 0) <= 1) or (isinstance(budget, float) and budget <= 1):
            raise UsageError(
                f"{budget!r} is not a budget. Write a size such as '20GiB', or a share of the device from "
                "above 0% to 100%, such as '85%'."
            )

    def __str__(self) -> str:
        return f"{self.size} B" if self.share is None else f"{100 * self.share:g}%"

    def allowance(self, device: torch.device, lasting_bytes: int) -> Allowance:
        """`lasting_bytes` are those of the tensors that are alive all through a step."""
        total = most = capacity(device)
        if device.type != "cpu":  # the context, other libraries and other processes
            others = total - torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_reserved(device)
            most = int(total * torch.cuda.get_per_process_memory_fraction(device))
        elif self.size:
            return Allowance(self.size, self.size, format_bytes(self.size))
        else:
            others = max(psutil.Process().memory_info().rss - lasting_bytes, 0)
        room = min(int(max((self.share or 1) * total - others, 0)), most)
        aim = room - int(_SLACK_SHARE * max(room - lasting_bytes, 0))
        if self.size and self.size <= room:
            return Allowance(self.size, min(self.size, aim), format_bytes(self.size), room)
        whole = f"{self} of {device}" if self.share else str(device)
        return Allowance(room, aim, f"{format_bytes(room)} (what {whole} leaves for tensors)", room)


def capacity(device: torch.device) -> int:
    if device.type == "cpu":
        return min([psutil.virtual_memory().total, *(limit.limit_bytes for limit in memory_limits())])
    return torch.cuda.mem_get_info(device)[1]
