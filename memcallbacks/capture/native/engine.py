"""Our own recorder as an engine. It records every step, on all threads."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, ClassVar

from torch import nn

from memcallbacks.capture.engine import CPU, DEVICES, Engine, Recording, Setting
from memcallbacks.capture.native import _recorder
from memcallbacks.capture.native.cpu_blocks import CpuBlocks
from memcallbacks.capture.native.loading import memory_limit
from memcallbacks.capture.native.records import NativeRecording, Stretch
from memcallbacks.capture.native.stacks import Stacks
from memcallbacks.capture.patch import intercept
from memcallbacks.capture.readings import Reading, Sample
from memcallbacks.capture.tensors.models import Named
from memcallbacks.capture.torch_private import around_compiling
from memcallbacks.options import MEMORY_VARIABLE

_FULL = (
    "the recorder has no room for more call stacks, so some ops have no module, line or name. "
    f"Set {MEMORY_VARIABLE} to more, such as 256MiB."
)


class NativeEngine(Engine):
    """One reader of the process's recorder."""

    counts_cuda = True
    _watching_cpu: ClassVar[dict["NativeEngine", CpuBlocks]] = {}  # they all share one

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._stacks = Stacks(setting.tracked)
        self._samples: list[Sample] = []  # of the marks
        self._step: Stretch | None = None
        self._named: set[int] = set()
        self._leave_compiler: Callable[[], None] | None = None
        with ExitStack() as stack:
            self._reader = _recorder.Reader(memory_limit(), setting.wants_ops)
            stack.callback(_recorder.pause, False)
            stack.callback(lambda: self._leave_compiler and self._leave_compiler())
            stack.callback(self._reader.close)
            stack.callback(self._watch_cpu, False)
            stack.callback(intercept(nn.Module, "_replicate_for_data_parallel", self._name_replica))
            if setting.wants_ops and (page := setting.open_page()):
                self._reader.set_page(page)  # it is unmapped when the reader lets go of it
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def review_models(self) -> None:
        self._named = set(self._stacks.review())
        for address in self._named:
            _recorder.name_module(address, address)
        self._reader.set_wants(self in self._watching_cpu, not self._named)
        if _recorder.is_full():
            self._setting.warn_once("stacks", _FULL)

    def _name_replica(self, replicate: Callable[..., Any], module: nn.Module) -> Any:
        """DataParallel calls copies of the modules, which it makes anew for each forward pass."""
        replica = replicate(module)
        if id(module) in self._named:
            _recorder.name_module(id(replica), id(module))
            weakref.finalize(replica, _recorder.name_module, id(replica), 0)
        return replica

    def _watch_cpu(self, wanted: bool) -> bool:
        """Returns whether it has just begun to, for which it counts every tensor that is there."""
        if wanted == (self in self._watching_cpu):
            return False
        self._reader.set_wants(wanted, not self._named)
        if wanted:
            self._watching_cpu[self] = next(iter(self._watching_cpu.copy().values()), None) or CpuBlocks()
            self._watching_cpu[self].count(self._older_tensors(self._setting.tracked), is_scan=True)
        elif (blocks := self._watching_cpu.pop(self)) not in self._watching_cpu.values():
            blocks.close()
        return wanted

    def _sample(self, reading: "_recorder.Reading") -> Sample:
        *_, level, missed_block, gauges = reading
        sample: Sample = {}
        for device, (peak, reserved, place, _) in zip(DEVICES, gauges, strict=False):
            site = (
                self._stacks.site(place, knows_ops=self._setting.wants_ops) if place[0] or place[1] else None
            )
            if device != "cpu" and peak >= 0:
                sample[device, "allocated"] = Reading(None, peak, True, site)
                sample[device, "reserved"] = Reading(None, reserved)
            elif device == "cpu" and self in self._watching_cpu:
                sample[CPU] = Reading(level, peak, not missed_block, site)
        return sample

    def mark(self) -> None:
        self._samples.append(self._sample(self._reader.read()))

    def stop(self, *, discard: bool) -> tuple[list[Sample], Recording | None]:
        step, self._step = self._step, None
        reading = self._reader.end_step() if step else self._reader.read()
        _recorder.pause(True)  # the ops until `resume` are ours
        samples, self._samples = [*self._samples, self._sample(reading)], []
        return samples, NativeRecording(step, reading, self._stacks) if step and not discard else None

    def begin_step(
        self, kind: Hashable, tensors: list[Named], *, planned: bool, watches_cpu: bool
    ) -> tuple[bool, Sample]:
        self._watch_cpu(watches_cpu)
        if watches_cpu:
            self._watching_cpu[self].count_new(each.tensor for each in tensors)
        if planned and self._leave_compiler:  # torch._dynamo.reset() may have dropped our callbacks
            self._leave_compiler()
            self._leave_compiler = None
        self._leave_compiler = self._leave_compiler or around_compiling(_pause, _resume)
        reading = self._reader.begin_step(hash(kind), not planned)
        self._step = Stretch(self._reader, reading) if self._setting.wants_ops else None
        return self._setting.wants_ops, self._sample(reading)

    def resume(self, *, watches_cpu: bool) -> Sample:
        has_counted = self._watch_cpu(watches_cpu)
        _recorder.pause(False)
        return {CPU: Reading(self._sample(self._reader.read())[CPU].level)} if has_counted else {}


# The compiler runs thousands of ops on fake tensors, from ever new stacks.
def _pause(*_: object) -> None:
    _recorder.pause(True)


def _resume(*_: object) -> None:
    _recorder.pause(False)
