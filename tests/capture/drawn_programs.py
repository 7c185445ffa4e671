"""Programs that get their tensors in unusual ways, and keep their own count of the bytes by arithmetic.

Run it in a process of its own, where no other tensor is alive.
"""

import gc
import io
import warnings
from collections import Counter

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from memcallbacks import MemoryTracker
from tests.support import HAS_TORCHSCRIPT, MIB

SPIKE = MIB  # it follows every action, and is above what any takes on its way
SIZES = st.sampled_from([4096, 8192, 20480])  # few, so that different blocks often have one size


def plain(size):
    return torch.ones(size // 4)


def from_numpy(size):
    return torch.from_numpy(np.ones(size // 4, "float32"))


def loaded(size):
    file = io.BytesIO()
    torch.save(from_numpy(size), file)
    return torch.load(io.BytesIO(file.getvalue()))


def windows_on(array):
    return [torch.from_numpy(array[start : start + 256]) for start in range(0, len(array) - 255, 64)]


def scripted(size):
    return torch.jit.script(torch.nn.Linear(size // 8, 2, bias=False).eval())


def loaded_script(size):
    torch.jit.save(torch.jit.freeze(scripted(size)), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


# Each makes something that holds exactly `size` bytes.
MADE_ANY_TIME = {
    "plain": plain,
    "view": lambda size: plain(size)[:3],
    "loaded": loaded,
    "mkldnn": lambda size: plain(size).to_mkldnn(),
    "shared": lambda size: plain(size).share_memory_(),
    "windows on a tensor": lambda size: windows_on(plain(size).numpy()),
}
MADE_BEFORE = MADE_ANY_TIME | {
    "numpy": from_numpy,
    "windows": lambda size: windows_on(np.ones(size // 4, "float32")),
}
if HAS_TORCHSCRIPT:
    MADE_BEFORE |= {"scripted": scripted, "loaded script": loaded_script}
BATCHES = [*MADE_BEFORE.keys() - {"scripted", "loaded script"}, "a window on the data"]


def things(kinds):
    return st.tuples(st.sampled_from(sorted(kinds)), SIZES)


ACTIONS = st.one_of(
    st.tuples(st.just("keep"), things(MADE_ANY_TIME)),
    st.tuples(st.sampled_from(["drop", "share", "resize"]), st.integers(0, 5)),
)


class Holdings:
    """What a program holds, with the size of each thing."""

    def __init__(self, before):
        self.things = [[MADE_BEFORE[kind](size), size, kind] for kind, size in before]

    @property
    def size(self):
        return sum(size for _, size, _ in self.things)

    def act(self, action, argument):
        if action == "keep":
            kind, size = argument
            self.things.append([MADE_ANY_TIME[kind](size), size, kind])
        elif self.things:
            thing = self.things[index := argument % len(self.things)]
            if action == "drop":
                del self.things[index]
            elif action == "share" and thing[2] in ("plain", "view", "loaded", "numpy"):
                thing[0].share_memory_()
                thing[2] = "shared"
            elif action == "resize" and thing[2] == "plain":
                thing[1] += 4096
                thing[0].resize_(thing[1] // 4)


def run(engine, before, steps, trace, is_frozen, afterwards):
    """Returns the run; and the level at the start, the peak and the level at the end of each step."""
    data = np.ones(1024, "float32")
    holdings, dataset, counted = Holdings(before), windows_on(data), []
    gc.collect()
    if is_frozen:
        gc.freeze()
    with MemoryTracker(engine=engine, trace=trace) as tracker:
        with tracker.epoch():
            for (kind, size), actions in steps:
                is_window = kind == "a window on the data"
                batch = torch.from_numpy(data[size // 1024 :][:300]) if is_window else MADE_BEFORE[kind](size)
                others = data.nbytes + (0 if is_window else size)
                with tracker.step(batch=batch):
                    levels = [holdings.size]
                    torch.empty(SPIKE, dtype=torch.uint8)
                    for action in actions:
                        holdings.act(*action)
                        levels.append(holdings.size)
                        torch.empty(SPIKE, dtype=torch.uint8)
                counted.append([others + level for level in (levels[0], max(levels) + SPIKE, levels[-1])])
                del batch
        torch.empty(afterwards, dtype=torch.uint8)
    gc.unfreeze()
    del dataset
    return tracker.results, counted, max(data.nbytes + holdings.size + afterwards, *(c[1] for c in counted))


def check(engine, examples):
    """Returns how many steps were exact, and how many that could have been were not."""
    warnings.filterwarnings("ignore", ".*torch.jit|.*memory is leaking")
    # The profiler cannot tell that such a batch is a part of a block which it has counted.
    batches = [kind for kind in BATCHES if engine == "native" or kind != "windows on a tensor"]
    exactness = Counter()

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(
        before=st.lists(things(MADE_BEFORE), max_size=6),
        steps=st.lists(st.tuples(things(batches), st.lists(ACTIONS, max_size=4)), min_size=3, max_size=8),
        trace=st.sampled_from(["auto", "none", "all"]),
        is_frozen=st.booleans(),
        afterwards=st.sampled_from([0, 2 * SPIKE]),
    )
    @example(
        before=[(kind, 8192) for kind in MADE_BEFORE if kind != "loaded script"],
        steps=[((kind, 8192), [("share", n), ("drop", n)]) for n, kind in enumerate(sorted(batches))],
        trace="auto",
        is_frozen=True,
        afterwards=2 * SPIKE,
    )
    def holds(**program):
        results, counted, highest = run(engine, **program)
        rows = results.steps()[["start_bytes", "peak_bytes", "allocated_bytes", "peak_exact"]].to_numpy()
        for (*levels, is_exact), expected in zip(rows.tolist(), counted, strict=True):
            assert levels == expected or (engine == "profiler" and not is_exact), (rows, counted)
            if "loaded script" in dict(program["before"]):
                assert not is_exact
            else:
                exactness[is_exact] += 1
        assert results.peak().peak_bytes == highest or not results.peak().exact

    holds()
    return exactness[True], exactness[False]
