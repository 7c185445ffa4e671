"""Times a step that is neither recorded nor watched. Both can take longer than a small model's own work."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from memcallbacks.planning.probe.backups import Backup
from memcallbacks.planning.probe.marks import Marker, pace
from memcallbacks.planning.probe.observers import Observer
from memcallbacks.planning.probe.saver import Saver, steers_backward
from memcallbacks.planning.probe.to_step import Pass, Passes, Timing
from memcallbacks.planning.recompute.caches import cache_parameters
from memcallbacks.planning.recompute.fingerprints import Fingerprint
from memcallbacks.planning.recompute.patching import CallId, Forward
from memcallbacks.planning.recompute.tensors import unobserved

_ROUNDS = 2  # of which the shorter is the less disturbed


def time_step(
    run: Callable[..., Pass], reset: Callable[[], None], model: nn.Module, passes: Passes, backup: Backup
) -> Timing | None:
    """Run the step of these passes again. None if it cannot be timed."""
    device, saves = passes.observer.marker.device, passes.measured.saves
    keeps = [saved.survived or saved.early or not saved.released for saved in saves]
    # As under a plan, only a few modules are stepped into: the first, and those whose cache is turned off.
    names = {name for name, module in model.named_modules() if cache_parameters(module)}
    names.add(next(iter(passes.observer.progress.calls)))
    rounds = []
    for _ in range(_ROUNDS):
        reset()
        before = pace()
        with closing(_QuickSaver(device, backup, keeps)) as saver, _no_collections():
            try:
                forward_end = run(saver, is_whole=True, names=names).marks[-1].index + 1
            except Exception:  # some backward passes cannot work with zeros for their small tensors too
                break
        seconds = [mark.seconds for mark in saver.marker.marks]
        times = sum(seconds[1:forward_end]), sum(seconds[forward_end:])
        rounds.append((*times, saver.checksum_s_per_byte, (before + pace()) / 2))
    hooks = _hook_seconds(device, backup)  # its backward pass also frees what a failed one has left queued
    if not rounds:
        return None
    least = np.min(rounds, axis=0)
    least[:2] = np.maximum(least[:2] - len(saves) * hooks, least[:2] / 2)
    return Timing(*least.tolist())


@contextmanager
def _no_collections() -> Iterator[None]:
    """A full one can take longer than a step."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@torch.enable_grad()
def _hook_seconds(device: torch.device, backup: Backup) -> np.ndarray:
    """What even the quick hooks add for each saved tensor, in forward and in backward."""
    n_saves, x = 64, torch.ones(8, device=device, requires_grad=True)

    def times(hooks: AbstractContextManager) -> np.ndarray:
        watch.lap()
        with hooks:
            y = reduce(lambda y, _: y.sin(), range(n_saves), x)
        forward = watch.lap()
        torch.autograd.grad(y, x, x)
        return np.array([forward, watch.lap()])

    with closing(_QuickSaver(device, backup, repeat(False))) as saver:
        watch, hooks = saver.marker.stopwatch, saved_tensors_hooks(saver.pack, saver.unpack)
        return np.median([times(hooks) - times(nullcontext()) for _ in range(5)], axis=0).clip(0) / n_saves


class _Bystander(Observer):
    """Watches nothing."""

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        return forward.__wrapped__(*args, **kwargs)


class _QuickSaver(Saver):
    """Drops each save that is not marked in `keeps`, with as little Python as it takes."""

    def __init__(self, device: torch.device, backup: Backup, keeps: Iterable[bool]) -> None:
        super().__init__(_Bystander(Marker(device)), backup, nn.Module(), set(), watchful=False)
        self._keeps = iter(keeps)
        self._largest_bytes = 0
        self.checksum_s_per_byte = 0.0

    def pack(self, tensor: torch.Tensor) -> Any:
        if next(self._keeps, True):
            return tensor.detach()
        if tensor.nbytes > self._largest_bytes and tensor.is_contiguous():
            self._time_checksum(tensor)
        if not steers_backward(tensor, (sys._getframe(1), sys._getframe(2))):
            return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, None
        with self.marker.pause(), unobserved():
            is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
            whole = tensor if is_whole else tensor.clone()
            refill = self._backup(whole.untyped_storage())
            return whole.shape, whole.stride(), whole.dtype, whole.device, refill

    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is not tuple:
            return packed
        since = self.marker.stopwatch.clock()
        shape, strides, dtype, device, refill = packed
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if refill:
            refill(tensor.untyped_storage())
        else:
            tensor.zero_()
        self.marker.stopwatch.leave_out(since)
        return tensor

    def _time_checksum(self, tensor: torch.Tensor) -> None:
        """A calibration has no tensor that is large enough to show this."""
        with self.marker.pause(), unobserved():
            first, seconds = tensor.detach().as_strided((1,), (1,)), []
            for part in (first, first, tensor):  # once to warm up
                Fingerprint(part)
                seconds.append(self.marker.stopwatch.lap())
            self._largest_bytes = tensor.nbytes
            self.checksum_s_per_byte = max(seconds[2] - seconds[1], 0) / tensor.nbytes
