"""Times a step that is neither recorded nor watched. Both can take longer than a small model's own work."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import nn

from memcallbacks.planning.probe.backups import Backup
from memcallbacks.planning.probe.marks import Marker
from memcallbacks.planning.probe.observers import Observer
from memcallbacks.planning.probe.saver import Saver
from memcallbacks.planning.probe.to_step import Pass, Passes, Saved, Timing
from memcallbacks.planning.recompute.caches import cache_parameters
from memcallbacks.planning.recompute.fingerprints import Fingerprint
from memcallbacks.planning.recompute.patching import CallId, Forward
from memcallbacks.planning.recompute.tensors import unobserved


def time_step(run: Callable[..., Pass], model: nn.Module, passes: Passes, backup: Backup) -> Timing | None:
    """Run the step of these passes once more. None if it cannot be timed."""
    marker, saves = Marker(passes.observer.marker.device), passes.measured.saves
    # As under a plan, only a few modules are stepped into: the first, and those whose cache is turned off.
    names = {name for name, module in model.named_modules() if cache_parameters(type(module))}
    names.add(next(iter(passes.observer.progress.calls)))
    with ExitStack() as stack:
        saver = stack.enter_context(closing(_QuickSaver(_Bystander(marker), backup, model, saves)))
        if gc.isenabled():  # a full collection can take longer than the step
            stack.callback(gc.enable)
            gc.disable()
        try:
            forward_marks = run(saver, is_whole=True, names=names).marks
        except RuntimeError:  # some backward passes cannot work with zeros for even their small tensors
            return None
    seconds = [mark.seconds for mark in marker.marks[forward_marks[0].index + 1 :]]
    forward_s = sum(seconds[: len(forward_marks) - 1])
    return Timing(forward_s, sum(seconds) - forward_s, saver.checksum_s_per_byte)


class _Bystander(Observer):
    """Watches nothing."""

    def intercept(self, call: CallId, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        return forward.__wrapped__(*args, **kwargs)


class _QuickSaver(Saver):
    """Drops the saves that an earlier pass could do without, with as little Python as it takes."""

    def __init__(self, observer: Observer, backup: Backup, model: nn.Module, saves: list[Saved]) -> None:
        super().__init__(observer, backup, model, set(), watchful=False)
        self._keeps = iter([saved.survived or saved.early or not saved.released for saved in saves])
        self._largest_bytes = 0
        self.checksum_s_per_byte = 0.0

    def pack(self, tensor: torch.Tensor) -> Any:
        if next(self._keeps, True):
            return tensor.detach()
        if tensor.nbytes > self._largest_bytes and tensor.is_contiguous():
            self._time_checksum(tensor)
        if tensor.is_floating_point():
            return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, None
        with self.marker.pause(), unobserved():  # indices and masks decide the shapes in backward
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
