"""Copies of storages that take no memory of the device that is being budgeted."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import torch

from memcallbacks.planning.recompute.tensors import unobserved
from memcallbacks.units import MIB

_CHUNK_BYTES = MIB

Refill = Callable[[torch.UntypedStorage], None]  # it writes the copied bytes to a storage of that size
Backup = Callable[[torch.UntypedStorage], Refill]


@contextmanager
def backups() -> Iterator[Backup]:
    """A function that copies a storage: a GPU's to host memory, and the CPU's to a temporary file."""
    with tempfile.TemporaryFile() as file:
        yield lambda storage: _to_file(file, storage) if storage.device.type == "cpu" else _to_host(storage)


def _to_host(storage: torch.UntypedStorage) -> Refill:
    with unobserved():
        return partial(_from_host, torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage))


def _from_host(copy: torch.UntypedStorage, storage: torch.UntypedStorage) -> None:
    with unobserved():
        storage.copy_(copy)


def _to_file(file: IO[bytes], storage: torch.UntypedStorage) -> Refill:
    start = file.seek(0, os.SEEK_END)
    size = file.write(_bytes_of(storage))
    file.flush()  # a full disk must show now, before anything is changed
    return partial(_from_file, file, start, size)


def _from_file(file: IO[bytes], start: int, size: int, storage: torch.UntypedStorage) -> None:
    """Only what has changed is written, as a data set or a checkpoint may be mapped for reading alone."""
    file.seek(start)
    memory = _bytes_of(storage).cast("B")
    for at in range(0, size, _CHUNK_BYTES):
        old = file.read(min(_CHUNK_BYTES, size - at))
        if memory[at : at + len(old)].tobytes() != old:
            memory[at : at + len(old)] = old


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    # After a tensor's `numpy()`, its storage could never be resized again, as FSDP does.
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
