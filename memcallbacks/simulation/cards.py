"""The cards that can be simulated."""

from typing import NamedTuple

from memcallbacks.errors import UsageError


class Card(NamedTuple):
    """A model of GPU.

    Its capacity is what CUDA offers of the advertised size, and its context is what a process holds outside
    torch's allocator. Both are from out-of-memory errors that real cards gave, and vary with the driver.
    """

    product: str
    capacity_gib: float
    context_mib: int
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def capacity_bytes(self) -> int:
        return round(self.capacity_gib * 1024) << 20

    @property
    def context_bytes(self) -> int:
        return self.context_mib << 20


CARDS = {
    "t4": Card("Tesla T4", 14.56, 130, (7, 5), 40),
    "l4": Card("NVIDIA L4", 22.03, 240, (8, 9), 58),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", 23.61, 480, (8, 9), 128),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 31.37, 600, (12, 0), 170),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 39.50, 510, (8, 0), 108),
    "l40s": Card("NVIDIA L40S", 44.40, 510, (8, 9), 142),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", 79.14, 510, (8, 0), 108),
    "h100-80gb": Card("NVIDIA H100 80GB HBM3", 79.19, 690, (9, 0), 132),
    "h200": Card("NVIDIA H200", 139.72, 670, (9, 0), 132),
}


def find_card(name: str) -> Card:
    if name not in CARDS:
        raise UsageError(f"There is no simulated card named {name!r}. Choose one of {', '.join(CARDS)}.")
    return CARDS[name]
