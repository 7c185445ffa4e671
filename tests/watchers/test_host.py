"""Host memory that grows with no tensor behind it."""

import mmap
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import memcallbacks
from memcallbacks import MemoryTracker
from memcallbacks.reports.overview import Overview
from memcallbacks.store.notes import HostSample, only
from memcallbacks.watchers.host.objects import ObjectCounts
from tests.support import MIB, ROOT, assert_warned
from tests.training import WIDTH, Net, alarms, found, train

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN generates no code")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Gives the run of one of `host_programs`."""
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split("."))) < (2, 33):
        pytest.skip("needs mallinfo2")
    folder = tmp_path_factory.mktemp("host")
    command = [sys.executable, "-m", "tests.watchers.host_programs", str(folder)]
    environment = {**os.environ, "MEMCALLBACKS_ENGINE": "native"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert_warned(result.stderr)
    return lambda name: memcallbacks.load(folder / name)


def only_finding(run, kind="leak", severity="warning"):
    table = run.findings()
    assert table[["kind", "severity"]].to_numpy().tolist() == [[kind, severity]], list(table["message"])
    return table.iloc[0]


def mib_per(unit, finding):
    return float(re.search(rf"([\d.]+) MiB an? {unit} from {unit} \d", finding.message)[1])


@pytest.mark.parametrize(
    ("name", "kind", "per_step", "item_bytes"),
    [
        ("records", "Record", 512, 4096),
        ("dicts_of_numbers", "dict", 10_000, sys.getsizeof({"loss": 0.5}) + sys.getsizeof(0.5)),
        ("arrays", "ndarray", 1, 2 * MIB),
    ],
)
def test_python_objects_are_named_with_their_container(ran, name, kind, per_step, item_bytes):
    leak = only_finding(ran(name))
    pattern = rf"gained ([\d,]+) `{kind}` objects between steps (\d+) and (\d+), about ([\d.]+) MiB"
    count, first, last, size = (float(n.replace(",", "")) for n in re.search(pattern, leak.message).groups())
    assert leak.holder == "Registry.entries"
    assert count == (last - first) * per_step
    assert size * MIB == pytest.approx(count * item_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("name", "evidence", "advice"),
    [
        ("arrow", "Arrow's arrays", "Arrow tables"),
        ("traced_numbers", "tracemalloc is tracing", "tracemalloc.stop()"),
        ("profiler", "Torch's profiler was recording", "schedule"),
        ("native_with_python_heap", "Python's heap grew by", "memray"),
        ("native_beside_small_objects", "Ruled out: fragmentation, the objects", "python_heap=True"),
        pytest.param("changing_shapes_and_native", "allocated and not freed", "python_heap", marks=on_x86),
    ],
)
def test_a_leak_gets_the_one_cause_that_the_evidence_shows(ran, name, evidence, advice):
    leak = only_finding(ran(name))
    assert evidence in leak.message
    assert advice in leak.advice
    assert leak.holder is None


def test_garbage_is_no_leak(ran):
    garbage = only_finding(ran("garbage"), "accumulation", "info")
    assert "`Knot`" in garbage.message
    assert "gc.collect()" in garbage.advice


def test_growth_once_an_epoch_is_given_in_epochs(ran):
    leak = only_finding(ran("native_once_an_epoch"))
    assert "from epoch 2," in leak.message
    assert mib_per("epoch", leak) == pytest.approx(20, rel=0.05)


def test_open_figures_are_found_in_five_epochs(ran):
    leak = only_finding(ran("open_figures"))
    assert "plt.close" in leak.advice
    assert mib_per("epoch", leak) == pytest.approx(1000 * 1000 * 4 / MIB, rel=0.15)


@on_x86
def test_the_kernel_cache_is_bounded(ran):
    cache = only_finding(ran("changing_shapes"), "fragmentation", "info")
    assert "oneDNN" in cache.message
    assert "ONEDNN_PRIMITIVE_CACHE_CAPACITY=1 and LRU_CACHE_CAPACITY=1" in cache.advice


def test_free_lists_tell_fragmentation_from_a_leak(ran):
    fragments = only_finding(ran("fragments"), "fragmentation")
    assert "MALLOC_MMAP_THRESHOLD_=131072" in fragments.advice
    assert mib_per("step", fragments) == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("name", "cause", "restarts"),
    [
        ("worker_reads_a_list", "copies the pages", True),
        ("workers_cache", "allocates and keeps", True),
        ("persistent_workers_cache", "allocates and keeps", False),
    ],
)
def test_workers_that_grow_in_short_epochs(ran, name, cause, restarts):
    leak = only_finding(ran(name))
    workers = int(re.search(r"one of (\d)", leak.message)[1])
    assert cause in leak.message
    assert ("starts over" in leak.message) == restarts
    assert mib_per("step", leak) == pytest.approx(4 / workers, rel=0.25)


@pytest.mark.parametrize(
    "name",
    """
    numpy_buffer torch_buffer mapped_file bounded_deque growing_batches worker_fills_its_queue closed_figures
    scheduled_profiler changing_shapes_without_cache fragments_with_low_threshold worker_reads_an_array
    collected_garbage
    """.split(),  # noqa: SIM905
)
def test_healthy_and_fixed_programs_have_no_finding(ran, name):
    assert list(ran(name).findings()["message"]) == []


@pytest.mark.parametrize("name", ["numpy_buffer", "changing_shapes_without_cache", "workers_cache"])
def test_objects_are_counted_only_when_the_process_allocates(ran, name):
    samples = only(HostSample, ran(name)._stored.notes(0))
    assert samples
    assert all(each.counted_since is None for each in samples)


def test_counting_objects_runs_none_of_their_code():
    calls = []

    class Meta(type):
        __hash__ = None

    @dataclass
    class Spy(metaclass=Meta):
        values: np.ndarray = field(default_factory=lambda: np.ones(MIB, np.uint8))
        __sizeof__ = __len__ = __getattribute__ = lambda *_: calls.append(1)

    counts, kept = ObjectCounts(), [Spy(), Spy()]
    assert counts.count(MIB, with_tensors=True) is None
    kept += [Spy() for _ in range(8)]
    gain = counts.count(8 * MIB, with_tensors=True)
    assert (gain.object_type, gain.objects, gain.object_bytes // MIB, calls) == ("Spy", 8, 8, [])


def test_the_headline_has_the_highest_rss_in_the_unit_of_the_others():
    run = train(steps=2, epochs=1, each_epoch=lambda *_: touched(400 * MIB), trace="none")
    highest, overview = run.epochs()["rss_peak_bytes"].max(), Overview(run._stored)
    size, unit = re.search(r"\(RSS\) reached ([\d.]+) (\w+)", overview.extent).groups()
    assert float(size) * {"MiB": MIB, "GiB": 1024 * MIB}[unit] == pytest.approx(highest, rel=0.005)
    assert overview.format_rss(500 * MIB) in ("500.0 MiB", "0.49 GiB")
    assert overview.format_rss(500 * MIB).endswith(unit)


def test_growth_in_rss_with_no_tensor_behind_it(monkeypatch):
    monkeypatch.setattr(torch, "a_library_cache", [], raising=False)
    blocks = lambda *_: torch.a_library_cache.append(touched(3 * MIB))  # noqa: E731
    leak = found(train(blocks, 40, trace="none"), "leak")
    assert "no tensor behind it" in leak.message
    assert leak.size_bytes == pytest.approx((40 - leak.step) * 3 * MIB, rel=0.2)


def touched(size):
    """Pages of its own, which malloc cannot serve from what earlier tests have freed."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    np.frombuffer(block, np.uint8)[:: mmap.PAGESIZE] = 1
    return block


class Hoarding(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.cache = size, []

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.cache.append(touched(self.size))
        return torch.ones(WIDTH)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("size", [MIB, 1])
def test_growth_in_a_loader_worker(size):
    model = Net()
    loader = torch.utils.data.DataLoader(Hoarding(size), num_workers=1, multiprocessing_context="fork")
    with MemoryTracker(model, trace="none") as tracker:
        for batch in loader:
            with tracker.step():
                model(batch).backward()
    assert ["loader worker" in message for message in alarms(tracker.results)] == [True] * (size == MIB)
