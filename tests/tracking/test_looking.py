"""Looking at the user's objects runs none of their code, and changes none of their state."""

import bdb
import dataclasses
import io
import pdb
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from traceback import walk_stack

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import memcallbacks
from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.capture.frames import locals_of
from tests.support import MIB
from tests.tracking.watching import watch

pytestmark = pytest.mark.usefixtures("engine")

SPIED = "__getattribute__ __iter__ __len__ __getitem__ __eq__ __repr__ __str__ items values keys get".split()  # noqa: SIM905


def spy_on(base, calls, names=SPIED, meta=type):
    """A subclass whose methods note our calls. With `__eq__`, its instances cannot be hashed."""

    def method(name):
        def noted(*arguments):
            lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in walk_stack(sys._getframe(1)))
            if ours := next((line for line in lines if line.startswith(memcallbacks.__path__[0])), None):
                calls.append(f"{base.__name__}.{name} from {ours}")
            return getattr(base, name)(*arguments)

        return noted

    return meta("Spy", (base,), {name: method(name) for name in names if hasattr(base, name)})


class Lazy(Mapping):
    def __init__(self, stored):
        self.stored = stored

    __getitem__ = __iter__ = __len__ = None


@dataclasses.dataclass
class Record:
    stored: torch.Tensor


class Plain:
    def __init__(self, stored):
        self.stored = stored


def spied_objects(calls):
    meta = spy_on(type, calls, [*SPIED, "__subclasscheck__", "__instancecheck__"])
    key = spy_on(str, calls, ["__repr__", "__str__", "__format__"])("key")
    return [
        spy_on(list, calls, meta=meta)([torch.ones(1)]),
        spy_on(tuple, calls, meta=meta)([torch.ones(2)]),
        spy_on(dict, calls, meta=meta)({key: torch.ones(3)}),
        spy_on(Record, calls, meta=meta)(torch.ones(4)),
        spy_on(Lazy, calls, meta=type(Lazy))({"x": torch.ones(5)}),
        spy_on(Plain, calls, meta=meta)(torch.ones(6)),
    ]


def test_no_object_is_asked_anything_in_a_fit_that_leaks_and_runs_out_of_memory(all_libraries):
    calls, leak = [], []
    batch = spied_objects(calls)
    model = spy_on(nn.Linear, calls, ["parameters", "named_children", "children", "modules"])(4, 4)
    model.extras = spied_objects(calls) * 6
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["extras"] = spied_objects(calls)
    with pytest.warns(MemcallbacksWarning, match="leaking"), MemoryTracker(model, optimizer) as tracker:
        for step in range(40):
            with suppress(RuntimeError), tracker.step(batch=batch):
                model(torch.ones(4)).sum().backward()
                leak.append(type(batch[-1])(torch.ones(MIB // 4)))
                cycle = type(batch[-1])(torch.ones(8))
                cycle.itself = cycle
                if step in (1, 39):
                    torch.empty(2**60, dtype=torch.uint8)
        memcallbacks.live_tensors()
    assert set(calls) == set()
    assert (tracker.results.status, len(tracker.results.steps())) == ({0: "finished"}, 40)
    assert set(tracker.results.tensors("start", step=0).query("category == 'input'").tensor) == {
        *("batch[0][0]", "batch[1][0]", "batch[2]['key']", "batch[3].stored", "batch[4]['x']")
    }


def test_no_mode_and_no_tensor_subclass_sees_a_call_of_ours():
    calls = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    class Ops(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    class Subclass(torch.Tensor):
        __torch_function__ = classmethod(Functions.__torch_function__)

    model = nn.Linear(4, 4)
    model.weight = nn.Parameter(torch.ones(4, 4).as_subclass(torch.Tensor))
    model.register_buffer("odd", torch.Tensor._make_subclass(Subclass, torch.ones(4)))
    batch = [torch.ones(4).to_sparse(), torch.ones(4).to_mkldnn(), model.odd]
    with Functions(), Ops(), MemoryTracker(model) as tracker:
        for _ in range(5):
            with tracker.step(batch=batch):
                pass
    assert calls == []
    assert len(tracker.results.steps()) == 5


def test_a_copy_on_write_tensor_is_not_copied():
    batch = torch._lazy_clone(original := torch.ones(8))
    with MemoryTracker() as tracker, tracker.step(batch=batch):
        memcallbacks.live_tensors()
    assert torch._C._is_cow_tensor(batch)
    assert torch._C._is_cow_tensor(original)


def test_a_batch_can_be_swapped():
    batch = torch.ones(8)
    with MemoryTracker(trace="none") as tracker, tracker.step(batch=batch):
        torch.utils.swap_tensors(batch, torch.zeros(2))
    assert batch.tolist() == [0, 0]


def test_a_function_paused_in_pdb_keeps_its_variables_and_what_was_typed():
    def paused(kept, changed):
        return kept, changed

    typed = io.StringIO("!changed = 3\n!watch()\nc\n")
    debugger, before = pdb.Pdb(stdin=typed, stdout=(shown := io.StringIO()), nosigint=True), sys.gettrace()
    debugger.use_rawinput = False
    try:
        with suppress(bdb.BdbQuit):
            result = debugger.runcall(paused, 1, 2)
    finally:
        sys.settrace(before)
    assert "memcallbacks.Run" in shown.getvalue()
    assert result == (1, 3)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="frames no longer have a dict")
def test_a_frames_dict_that_a_library_holds_is_left_as_it_was():
    def train(rate):
        settings = sys._getframe().f_locals
        later = watch()
        return settings, later

    assert train(0.1)[0] == {"rate": 0.1}


def test_variables_of_every_kind_are_read_and_none_is_kept():
    free = 1

    def function(argument, captured, *rest):
        local, cell, deleted = Plain(2), 3, 4
        del deleted
        found = locals_of(sys._getframe())
        reference = weakref.ref(found.pop("local"))
        del local
        return found, reference(), lambda: (free, captured, cell)

    found, kept, _ = function(5, 6, 7)
    assert found == {"argument": 5, "captured": 6, "rest": (7,), "cell": 3, "free": 1}
    assert kept is None
