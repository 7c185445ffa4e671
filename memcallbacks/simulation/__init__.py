"""A simulated GPU, on which torch's own CUDA build runs with no card. Memory is counted; kernels do nothing.

The C library in `src/` stands in for NVIDIA's. It is loaded only by a process that starts in `environment()`.
"""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

from memcallbacks.errors import MemcallbacksError, UsageError
from memcallbacks.options import CARD_VARIABLE
from memcallbacks.simulation import build
from memcallbacks.simulation.cards import Card, find_card

VARIABLE = "MEMCALLBACKS_SIMULATED_GPU"


class SimulationError(MemcallbacksError):
    """The simulated GPU cannot run here."""


def environment(card: str | Card, count: int = 1) -> dict[str, str]:
    """This process's environment, changed so that a child sees `count` simulated cards and no real one."""
    name, card = (card, find_card(card)) if isinstance(card, str) else (card.product, card)
    if count < 1:
        raise UsageError(f"The number of simulated cards must be at least 1, not {count}.")
    if problem := missing():
        raise SimulationError(f"The simulated GPU cannot run here. {problem}")
    # Compilers keep the kernel that timed best, and here times mean nothing.
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "memcallbacks", "simulation")
    variables = os.environ | {
        VARIABLE: _describe(card, count),
        CARD_VARIABLE: name,
        "LD_PRELOAD": _put_first(build.DRIVER, "LD_PRELOAD"),  # by name, as a path could not have spaces
        "LD_LIBRARY_PATH": _put_first(str(build.LIBRARIES), "LD_LIBRARY_PATH"),
        "TRITON_LIBCUDA_PATH": str(build.LIBRARIES),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
    }
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # it chose among the real cards
    return variables


def torchrun_variables(world_size: int, local_size: int) -> dict[str, str]:
    """What rank 0 would find in its environment. Nothing listens on the port."""
    ranks = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0")
    sizes = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(local_size)}
    return ranks | sizes | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def missing() -> str | None:
    """What the simulation lacks here, if anything."""
    if (failure := build.LIBRARIES / build.FAILURE).exists():
        return f"It was left out when memcallbacks was installed. {failure.read_text(encoding='utf-8')}"
    if not (build.LIBRARIES / build.DRIVER).exists():
        return "It has not been compiled. Install memcallbacks with pip, which compiles it."
    # Importing torch would take seconds, and only the child needs it.
    torch = find_spec("torch")
    facts = runpy.run_path(str(Path(torch.origin).with_name("version.py"))) if torch and torch.origin else {}
    if not (facts.get("cuda") or "").startswith(("12.", "13.")):
        found = f"torch {facts['__version__']}" if facts else "no torch"
        return (
            f"It needs a build of torch for CUDA 12 or 13, and {found} is installed. PyPI's for Linux is "
            "one, and needs no card: `pip install --force-reinstall torch`, with no `--index-url`."
        )
    return None


def _describe(card: Card, count: int) -> str:
    """The machine, as `read_machine` in `src/devices.c` takes it."""
    capacity, context = card.capacity_bytes, card.context_bytes
    # The threads of a multiprocessor and the KiB of shared memory of a block, by compute capability.
    threads, shared_kib = {(7, 5): (1024, 64), (8, 0): (2048, 163), (9, 0): (2048, 227)}.get(
        card.capability, (1536, 99)
    )
    numbers = (count, capacity, context, *card.capability, card.multiprocessors, threads, shared_kib << 10)
    return f"{' '.join(map(str, numbers))} {card.product} (simulated)"


def _put_first(entry: str, variable: str) -> str:
    return os.pathsep.join(filter(None, [entry, os.environ.get(variable)]))
