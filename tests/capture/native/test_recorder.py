"""The recorder beside threads, other tools and odd tensors. It holds nothing, and leaves nothing."""

import cProfile
import ctypes
import gc
import os
import random
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import takewhile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.testing._internal.two_tensor import TwoTensor

import memcallbacks
from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.capture.native import _recorder
from tests.capture.native.programs import ODD_STEP, assert_same_answers, block, train
from tests.jobs import installed, small_net, train_step
from tests.support import MIB, run_python
from tests.training import line_of


def rises(run, column="peak_bytes"):
    steps = run.steps()
    return list(steps[column] - steps.start_bytes[0])


def on_threads(work, count=4):
    threads = [threading.Thread(target=work, args=[index]) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_racing_threads_have_an_exact_level_and_peak():
    sizes = [[random.Random(index).randrange(1, 5000) for _ in range(300)] for index in range(4)]
    all_made, handed_on = threading.Barrier(4), [[] for _ in range(4)]

    def work(index):
        for size in sizes[index]:
            block(size)
        handed_on[index] += map(block, sizes[index])
        all_made.wait()
        handed_on[index - 1].clear()

    with MemoryTracker() as tracker:
        for _ in range(10):
            with tracker.step():
                on_threads(work)
    run = tracker.results
    assert rises(run) == [sum(map(sum, sizes))] * 10
    assert rises(run, "allocated_bytes") == [0] * 10
    assert run.steps().peak_exact.all()
    ops = run.ops(step=1)
    assert (ops.op == "aten::ones").sum() == 2 * 4 * 300
    assert ops.peak_bytes.max() == run.steps().peak_bytes[1]


def test_another_thread_that_leaves_the_routine_gets_its_rows_and_the_step_keeps_its_own():
    model = small_net()
    optimizer = torch.optim.Adam(model.parameters())
    model[1].register_forward_hook(lambda *_: on_threads(lambda _: step == 8 and block(MIB), 1))
    with MemoryTracker(model, optimizer) as tracker:
        for step in range(10):  # noqa: B007
            with tracker.step():
                train_step(model, optimizer)
    usual, odd = (tracker.results.ops(step=step) for step in (2, 8))
    (theirs,) = odd[odd.alloc_bytes == MIB].itertuples()
    # Its op began while the step still repeated another, and so has no name.
    assert (theirs.op, theirs.phase) == ("(alloc)", "other")
    assert "# the block" in line_of(theirs.source)
    own = [list(ops.label[ops.phase != "other"]) for ops in (odd, usual)]
    assert own[0] == own[1]


def test_a_thread_that_only_looks_at_tensors_adds_no_rows_and_spoils_no_repeat():
    older, done = torch.ones(8), threading.Event()

    def look():
        while not done.wait(0.0001):
            for _ in range(20):
                older.view(2, 4)

    threads = [threading.Thread(target=look) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        reference, *runs = (train("forward", trace=trace) for trace in ["all"] + ["auto"] * 8)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    for run in runs:
        assert run.steps().traced.sum() == 4
        assert run.ops(step=ODD_STEP).duration_s.isna()[0]  # it began under a script
        assert_same_answers(run, reference, ODD_STEP)


def test_torchscript_forks_are_counted():
    source = """
def part(size: int):
    return torch.ones(size, dtype=torch.uint8)
def whole(size: int):
    return [torch.jit.wait(each) for each in [torch.jit.fork(part, size) for _ in range(3)]]
"""
    unit = torch.jit.CompilationUnit(source)
    with MemoryTracker() as tracker:  # all are kept, as the pool's threads let go of them in their own time
        kept = [unit.whole(MIB) for _ in range(5)]
    assert rises(tracker.results) == [len(kept) * 3 * MIB]


def test_lightnings_async_checkpoints_leave_no_drift():
    run_python(
        """
        import gc, lightning, torch, memcallbacks
        from lightning.pytorch.plugins.io import AsyncCheckpointIO

        class Wide(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(64, 4096, bias=False)
            def training_step(self, batch):
                return self.net(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
            def on_train_epoch_start(self):
                if writer._executor:  # on a busy machine it would fall behind
                    writer._executor.submit(int).result()
                gc.collect()  # torch 2.7 leaves what it has saved in a cycle

        writer = AsyncCheckpointIO()
        callback = memcallbacks.MemoryTrackerCallback(dirpath="run", verbose=False)
        trainer = lightning.Trainer(
            max_epochs=10, plugins=[writer], callbacks=callback, logger=False, accelerator="cpu"
        )
        trainer.fit(Wide(), torch.utils.data.DataLoader(torch.ones(40, 64), 2))
        """
    )
    steps = memcallbacks.load("run").steps()
    # Weights, gradients and Adam's two averages are 1 MiB each.
    assert steps[steps.epoch >= 5].allocated_bytes.min() // MIB == 4


def test_fits_on_several_threads_all_get_traces_and_leave_nothing():
    before = installed()

    def trial(index):
        model = small_net()
        optimizer = torch.optim.Adam(model.parameters())
        with MemoryTracker(model, optimizer, dirpath=f"trial{index}") as tracker:
            for _ in range(6):
                with tracker.step():
                    train_step(model, optimizer)
        return tracker.results

    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(trial, range(6)))
    assert installed() == before
    for run in runs:
        assert (run.ops(step=1).query("op == 'aten::linear'").module.dropna().tolist()) == ["0", "3"]


def test_the_gradients_of_what_another_thread_trains_are_never_read():
    """Torch crashes if one thread reads `.grad` while another sets it to None."""
    model, read, may_train = small_net(), set(), threading.Event()
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer)

    class Watched(nn.Parameter):
        @property
        def grad(self):
            read.add(threading.current_thread())
            return super().grad

        grad = grad.setter(torch.Tensor.grad.__set__)

    model[0].weight.__class__ = Watched
    thread = threading.Thread(target=lambda: may_train.wait() and train_step(model, optimizer))
    thread.start()
    with MemoryTracker() as tracker:
        may_train.set()
        thread.join()
    assert read == {thread}
    assert "optimizer" in set(tracker.results.ops().phase)


def test_a_second_tracker_gets_all_that_the_first_does_even_if_it_starts_within_a_step():
    second = MemoryTracker()
    with MemoryTracker() as first:
        for step in range(8):
            with first.step():
                block(1000)
                with second if step == 6 else nullcontext():
                    block(3000)
                block(2000)
    assert rises(first.results) == [3000] * 8
    assert rises(second.results) == [3000]
    assert list(first.results.ops(step=6).alloc_bytes) == [1000, 0, 3000, 0, 2000, 0]
    assert list(second.results.ops().alloc_bytes) == [3000, 0]


@pytest.mark.parametrize("first", ["native", "profiler"])
def test_beside_a_tracker_with_the_other_engine_the_later_one_has_only_counters(first):
    engines = [first, *{"native", "profiler"} - {first}]
    earlier, later = (MemoryTracker(engine=engine) for engine in engines)
    with pytest.warns(MemcallbacksWarning, match="another tracker"), earlier, later:
        block(1000)
    assert rises(earlier.results) == [1000]
    assert later.results.steps().peak_bytes.isna().all()


@pytest.mark.parametrize("tool", [lambda: profile(profile_memory=True, record_shapes=True), cProfile.Profile])
def test_another_profiler_changes_nothing_for_us(tool):
    runs = []
    for context in (tool(), nullcontext()):
        with context:
            runs.append(train("larger op"))
    assert_same_answers(*runs, ODD_STEP)


def test_torchs_profiler_sees_what_it_sees_alone():
    model, seen = small_net(), []
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        with profile(profile_memory=True) as theirs:
            train_step(model, optimizer)
            optimizer.zero_grad()
        # Not `key_averages()`, which gives a free to one op or the next by the clock.
        seen.append(Counter((each.name(), each.nbytes()) for each in theirs.profiler.kineto_results.events()))

    step(), step()
    with MemoryTracker(model, optimizer) as tracker:
        for _ in range(6):
            with tracker.step():
                step()
    assert seen[2:] == [seen[1]] * 6
    assert {"aten::linear", "[memory]"} <= {name for name, _ in seen[1]}


def test_torch_func_has_the_peak_that_it_has_alone():
    weight, inputs = torch.ones(256, 256), torch.ones(4, 256)
    per_sample = torch.func.vmap(torch.func.grad(lambda w, x: (w @ x).sum()), (None, 0))
    with MemoryTracker(trace="all") as tracker:
        for count in (1, 20):
            with tracker.step():
                for _ in range(count):
                    per_sample(weight, inputs).sum()
    once, often = rises(tracker.results)
    assert MIB <= once == often < 3 * MIB


@pytest.mark.parametrize("make", [torch.ones, lambda *shape: TwoTensor(torch.ones(shape), torch.ones(shape))])
def test_tensors_can_be_swapped_in_a_traced_step(make):
    layer = nn.Linear(8, 8, bias=False)
    layer.weight = nn.Parameter(make(8, 8))
    with MemoryTracker(layer, trace="all") as tracker:
        for _ in range(2):
            with tracker.step():
                layer(torch.ones(2, 8)).sum().backward()
                layer.zero_grad()
                torch.utils.swap_tensors(layer.weight, nn.Parameter(make(8, 8)))
    assert tracker.results.steps().traced.all()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_chain_of_sparse_products_holds_two_at_a_time():
    matrix = torch.ones(200, 200).to_sparse_csr()
    with MemoryTracker() as tracker:
        for count in (2, 20, 20, 20, 20):
            with tracker.step():
                product = matrix
                for _ in range(count):
                    product = product * 2
                del product
    assert len(set(rises(tracker.results))) == 1
    assert rises(tracker.results)[0] >= 2 * 200 * 200 * (4 + 8)


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_are_harmless_and_only_true_shapes_are_told():
    with MemoryTracker() as tracker:
        odd = [
            torch.ones(3, 3).to_sparse(),
            torch.ones(3, device="meta"),
            torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
            torch.ones(3, 3).to_mkldnn(),
            torch.ones(3)._lazy_clone(),
            torch.empty(0),
            torch.ones(1).expand(2**33)[:5],
        ]
        for tensor in odd:
            tensor * tensor
        with torch._subclasses.FakeTensorMode():
            torch.ones(MIB).relu()
        six, seven = torch.ones(1, 2, 3, 4, 5, 6), torch.ones([3] * 7)
        six.sum(), seven.sum()
    shapes = tracker.results.tensors("end").set_index("size_bytes").tensor_shape
    assert (shapes[720 * 4], shapes[3**7 * 4]) == ((1, 2, 3, 4, 5, 6), None)


def test_short_lived_code_has_its_own_lines():
    with MemoryTracker() as tracker:
        for line in range(1, 200):
            exec(compile("\n" * (line - 1) + "torch.ones(1)", "/déjà 見/𝓍.py", "exec"))  # noqa: RUF001
    sources = tracker.results.ops().query("op == 'aten::ones'").source
    assert list(sources) == [f"/déjà 見/𝓍.py:{line}" for line in range(1, 200)]  # noqa: RUF001


def test_a_deep_stack_keeps_its_innermost_line():
    def descend(depth):
        return descend(depth - 1) if depth else block(10)

    with MemoryTracker() as tracker:
        descend(600)
    assert "# the block" in line_of(tracker.results.ops().source[0])


def test_more_stacks_than_there_is_room_for_cost_only_their_lines(monkeypatch):
    monkeypatch.setenv("MEMCALLBACKS_RECORDER_MEMORY", "1MiB")

    def branch(depth):
        if not depth:
            return block(8)
        branch(depth - 1)
        return branch(depth - 1)

    with pytest.warns(MemcallbacksWarning, match="no room for more call stacks"), MemoryTracker() as tracker:
        branch(11)
    ones = tracker.results.ops().query("op == 'aten::ones'")
    assert (len(ones), set(ones.alloc_bytes)) == (2**11, {8})
    assert ones.source.notna().iloc[[0, -1]].tolist() == [True, False]


def test_its_memory_is_bounded_whatever_a_step_does():
    result = run_python(
        """
        import psutil, torch
        from memcallbacks import MemoryTracker

        def rss():  # without the pages of files, which the system may drop at any time
            used = psutil.Process().memory_info()
            return used.rss - used.shared

        with MemoryTracker() as tracker:
            with tracker.step():
                torch.ones(1).add(1)
            with tracker.step():
                before = rss()
                for number in range(1_000_000):
                    abs(min(number, 3))  # torch's profiler keeps an event for each such call
                in_python = rss() - before
                for _ in range(400_000):
                    torch.ones(1).add(1)
                print(in_python, rss() - before)
        """,
        warns="step 1 has no op rows",
    )
    in_python, in_ops = map(int, result.stdout.split())
    assert in_python < MIB
    assert 32 * MIB < in_ops < 64 * MIB


@cache
def slots_of(library):
    lines = subprocess.check_output(["readelf", "-rW", library], text=True).splitlines()
    return [int(line.split()[0], 16) for line in lines if "JUMP_SLO" in line or "GLOB_DAT" in line]


def hooked_slots():
    """How many words of torch's libraries point into the recorder."""
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [(*(int(end, 16) for end in each[0].split("-")), each[1], each[-1]) for each in maps]
    ((low, high),) = [(a, b) for a, b, mode, path in spans if path == _recorder.__file__ and "x" in mode]
    count = 0
    for library in {path for *_, path in spans if Path(path).name.startswith(("libc10", "libtorch_"))}:
        base = min(start for start, *_, path in spans if path == library)
        count += sum(low <= ctypes.c_uint64.from_address(base + at).value < high for at in slots_of(library))
    return count


def has_callbacks():
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    function = library._ZN2at18hasGlobalCallbacksEv
    function.restype = ctypes.c_bool
    return function()


def test_nothing_stays_hooked_after_an_error():
    before = installed()
    with pytest.raises(ZeroDivisionError), MemoryTracker():
        assert hooked_slots() >= 6
        assert has_callbacks()
        _ = 1 / 0
    assert (hooked_slots(), has_callbacks()) == (0, False)
    assert installed() == before


def test_torch_calls_no_callback_in_a_step_that_repeats_another():
    seen = []
    with MemoryTracker() as tracker:
        for size in [100] * 6 + [200] + [100] * 2:
            with tracker.step():
                block(size)
                seen.append(has_callbacks())
    assert seen == [True] * 3 + [False] * 3 + [True, True, False]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_beside_a_busy_thread_neither_hang_nor_record():
    done = threading.Event()

    def churn():
        for _ in takewhile(lambda _: not done.is_set(), range(50_000)):  # more might outgrow the recorder
            torch.ones(10).add(1)

    with MemoryTracker(trace=[]) as tracker:
        thread = threading.Thread(target=churn)
        thread.start()
        try:
            for _ in range(20):
                if (child := os.fork()) == 0:
                    try:
                        block(64 * MIB)
                        os._exit(has_callbacks())
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
            thread.join()
    assert rises(tracker.results)[0] < 1000


def test_a_forked_child_can_track_and_train():
    run_python(
        """
        import multiprocessing, torch
        from memcallbacks import MemoryTracker

        def train():
            with MemoryTracker(dirpath="child", engine="native"):
                torch.ones(1000, requires_grad=True).sum().backward()

        with MemoryTracker(dirpath="parent", engine="native"):
            child = multiprocessing.get_context("fork").Process(target=train)
            child.start()
            child.join()
        assert child.exitcode == 0
        """
    )
    assert "backward" in set(memcallbacks.load("child").ops().phase)
    assert memcallbacks.load("parent").status == {0: "finished"}


def test_gradients_that_a_step_makes_and_drops_have_their_names_with_any_optimizer():
    model = small_net()
    with MemoryTracker(model) as tracker:
        model(torch.ones(1, 64)).sum().backward()
        block(MIB)
        model.zero_grad()
        gc.collect()
    gradients = tracker.results.tensors().query("category == 'gradient'")
    assert dict(zip(gradients.tensor, gradients.tensor_shape, strict=True)) == {
        f"{name}.grad": tuple(parameter.shape) for name, parameter in model.named_parameters()
    }


def test_the_planner_probes_beside_a_profiler_and_a_tracker():
    model, batch = small_net(), torch.ones(512, 64)

    def plan():
        return memcallbacks.plan_checkpoints(model, lambda x: model(x).sum(), batch, verbose=False)

    alone = plan().baseline_peak_bytes
    with profile(), MemoryTracker(model) as tracker:
        assert plan().baseline_peak_bytes == alone
    assert tracker.results.steps().peak_exact.all()
