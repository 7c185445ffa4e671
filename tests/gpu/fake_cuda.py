"""A fake of CUDA's caching allocator, built from its documented rules, for machines with no GPU.

It stands in for torch's C functions, so torch's own Python wrappers run above it, and it reports to the real
profiler through the function that the real allocator calls.
"""

import ctypes
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support import MIB

TOTAL = 16 * 1024 * MIB
LIBRARIES = Path(torch.__file__).parent / "lib"
_CUDA = 1


def _exported(library, symbol, *arguments):
    function = getattr(ctypes.PyDLL(str(LIBRARIES / library)), symbol)
    function.argtypes, function.restype = arguments, None
    return function


def rounded(size, unit):
    return -(-size // unit) * unit


@dataclass(eq=False)
class FakeBlock:
    device: "FakeDevice"
    address: int
    size: int
    stream: int
    state: str = "inactive"
    requested: int = 0
    used_on: set = field(default_factory=set)

    def record_stream(self, stream):
        self.used_on.add(stream)

    def free(self):
        self.device.free(self)


class FakeDevice:
    def __init__(self, cuda, index):
        self.cuda, self.index = cuda, index
        self.segments = []  # each a list of blocks
        self.history = []
        self.busy_streams = set()
        self.retries = 0
        self.peaks = dict.fromkeys(self.levels(), 0)
        self._is_small = {}
        self._next_address = (index + 1) << 40

    def blocks(self, *states):
        return [block for segment in self.segments for block in segment if block.state in states]

    def levels(self):
        active = self.blocks("active_allocated", "active_pending_free")
        split = [block for segment in self.segments if len(segment) > 1 for block in segment]
        return {
            "allocated": sum(block.size for block in self.blocks("active_allocated")),
            "active": sum(block.size for block in active),
            "requested": sum(block.requested for block in active),
            "reserved": sum(block.size for segment in self.segments for block in segment),
            "inactive_split": sum(block.size for block in split if block.state == "inactive"),
        }

    def malloc(self, requested, stream=0):
        self.cuda.initialized = True
        self.cuda.tick(100)
        for block in self.blocks("active_pending_free"):  # a deferred free ends in a later allocation
            if not block.used_on & self.busy_streams:
                self._complete(block)
        size = rounded(requested, 512)
        is_small = size <= MIB
        fitting = [
            (block, segment)
            for segment in self.segments
            for block in segment
            if block.state == "inactive" and block.stream == stream and block.size >= size
            if self._is_small[segment[0].address] == is_small
        ]
        block, segment = min(fitting, key=lambda pair: pair[0].size, default=None) or self._grow(size, stream)
        rest = block.size - size
        if rest >= 512 if is_small else rest > MIB:
            segment.insert(segment.index(block) + 1, FakeBlock(self, block.address + size, rest, stream))
            block.size = size
        block.state, block.requested, block.used_on = "active_allocated", requested, set()
        self._record("alloc", block)
        self._report(block, block.size)
        return block

    def _grow(self, size, stream):
        total = 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else rounded(size, 2 * MIB)
        block = FakeBlock(self, self._next_address, total, stream, requested=total)
        self._next_address += total
        self._is_small[block.address] = size <= MIB
        self.segments.append([block])
        self._record("segment_alloc", block)
        return block, self.segments[-1]

    def free(self, block):
        self.cuda.tick(100)
        block.state = "active_pending_free"
        self._record("free_requested", block)
        self._report(block, -block.size)
        if not block.used_on:
            self._complete(block)

    def _complete(self, block):
        self._record("free_completed", block)
        block.state = "inactive"
        segment = next(segment for segment in self.segments if block in segment)
        for position in range(len(segment) - 1, 0, -1):
            if segment[position].state == segment[position - 1].state == "inactive":
                segment[position - 1].size += segment.pop(position).size

    def _record(self, action, block):
        if self.cuda.max_entries:
            entry = {"action": action, "addr": block.address, "size": block.requested, "stream": block.stream}
            self.history.append({**entry, "time_us": self.cuda.tick(1)})
            del self.history[: -self.cuda.max_entries]

    def _report(self, block, size):
        levels = self.levels()
        self.peaks = {name: max(level, self.peaks[name]) for name, level in levels.items()}
        if self.cuda.backend == "native":
            device = _CUDA | self.index << 8
            self.cuda.report(block.address, size, levels["allocated"], levels["reserved"], device)

    def stats(self):
        self.cuda.reads += 1
        stats = {
            f"{name}_bytes": {"all": {"current": level, "peak": self.peaks[name]}}
            for name, level in self.levels().items()
        }
        return {**stats, "num_alloc_retries": self.retries}

    def snapshot(self):
        return [
            {
                "device": self.index,
                "address": segment[0].address,
                "total_size": sum(block.size for block in segment),
                "stream": segment[0].stream,
                "segment_pool_id": self.cuda.pool,
                "is_expandable": False,
                "blocks": [
                    {"size": b.size, "requested_size": b.requested, "state": b.state} for b in segment
                ],
            }
            for segment in self.segments
        ]


class FakeCuda:
    """Index it for a device. It counts as initialised from its first allocation."""

    def __init__(self, monkeypatch, count=3):
        self.initialized = False
        self.backend, self.pool, self.pinned = "native", (0, 0), 0
        self.max_entries = self.reads = 0
        self._now = time.time_ns() // 1000
        self._devices = [FakeDevice(self, index) for index in range(count)]
        size = ctypes.c_size_t
        symbol = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
        self.report = _exported("libc10.so", symbol, size, ctypes.c_int64, size, size, ctypes.c_uint16)
        functions = {
            "_cuda_memoryStats": lambda index: self[index].stats(),
            "_cuda_resetPeakMemoryStats": lambda index: self[index].peaks.update(self[index].levels()),
            "_cuda_hasPrimaryContext": lambda index: bool(self[index].segments),
            "_cuda_getAllocatorBackend": lambda: self.backend,
            "_cuda_isHistoryEnabled": lambda: self.max_entries > 0,
            "_cuda_record_memory_history": self._record_history,
            "_cuda_record_memory_history_legacy": lambda on, *_: self._record_history(on, None, "python", 1),
            "_cuda_memorySnapshot": self._snapshot,
            "_cuda_hostMemoryStats": lambda: {"allocated_bytes": {"current": self.pinned}},
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch._C, name, self._once_initialized(function), raising=False)
        for module in (torch.cuda, torch.cuda.memory):
            monkeypatch.setattr(module, "is_initialized", lambda: self.initialized)
        monkeypatch.setattr(torch.cuda, "device_count", self._once_initialized(lambda: count))
        monkeypatch.setattr(torch.cuda, "get_device_properties", self._once_initialized(self._properties))
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)

    def __getitem__(self, index):
        return self._devices[index]

    def tick(self, microseconds):
        self._now += microseconds
        return self._now

    def _once_initialized(self, function):
        def checked(*arguments):
            assert self.initialized, "CUDA was touched before the program used it"
            return function(*arguments)

        return checked

    def _properties(self, index):
        assert self[index].segments, "a device that is not in use was touched"
        return SimpleNamespace(total_memory=TOTAL, uuid=f"fake-{index}")

    def _record_history(self, enabled, context, stacks, max_entries, *_):
        assert self.backend == "native"
        self.max_entries = max_entries if enabled else 0
        if not enabled:
            for device in self._devices:
                device.history.clear()

    def _snapshot(self, *_):
        return {
            "segments": [segment for device in self._devices for segment in device.snapshot()],
            "device_traces": [list(device.history) for device in self._devices],
        }


def on_autograd_thread(work):
    """Run on another thread that has this one's profiler, as autograd's thread for a GPU does."""
    capture = _exported("libtorch_cpu.so", "_ZN2at16ThreadLocalStateC1Ev", ctypes.c_void_p)
    adopt = _exported(
        "libtorch_cpu.so", "_ZN2at16ThreadLocalState19setThreadLocalStateERKS0_", ctypes.c_void_p
    )
    callers, own = (ctypes.create_string_buffer(16384) for _ in range(2))
    capture(callers)

    def run():
        capture(own)
        adopt(callers)
        try:
            work()
        finally:
            adopt(own)

    on_plain_thread(run)


def on_plain_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


op = torch._C._profiler._RecordFunctionFast


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context, token, layer):
        with op("aten::mm"):
            scratch = layer.device.malloc(layer.scratch)
            context.output, context.layer = layer.device.malloc(layer.output), layer
            scratch.free()
        return token.view_as(token)

    @staticmethod
    def backward(context, gradient):
        with op("aten::mm_backward"):
            temporary = context.layer.device.malloc(context.layer.output)
        temporary.free()
        context.output.free()
        return gradient, None


class FakeLayer(torch.nn.Module):
    """It keeps `output` bytes for backward, which needs as much again. A CPU scalar carries the graph."""

    def __init__(self, device, weight=2 * MIB, output=4 * MIB, scratch=2 * MIB):
        super().__init__()
        self.device, self.output, self.scratch = device, output, scratch
        self.weight_block = device.malloc(weight)

    def move(self, device):
        self.weight_block.free()
        self.device, self.weight_block = device, device.malloc(self.weight_block.requested)

    def forward(self, token):
        return _Product.apply(token, self)


def train_step(model):
    on_autograd_thread(model(torch.ones((), requires_grad=True)).backward)
