"""Two devices in one process."""

import pytest
import torch
from torch import nn

from tests.gpu.tracking import SQUARE, empty, stack, track, track_with_messages
from tests.support import MIB

BOTH = ["cuda:0", "cuda:1"]

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("second_device")]


def peaks():
    return [torch.cuda.max_memory_allocated(device) for device in BOTH]


def test_moving_layers_between_devices_changes_both_peaks():
    model = nn.Sequential(*(stack(1) for _ in range(4)))

    def work():
        value = torch.ones(256, 256)
        for block in model:
            value = block(value.to(block[0].weight.device))
        value.sum().backward()
        model.zero_grad()
        theirs.append(peaks())

    theirs = []
    for on_first in (3, 1):
        for number, block in enumerate(model):
            block.to(BOTH[number >= on_first])
        work()  # cuBLAS takes its workspaces
        run = track(work, model, devices=BOTH)
        assert [run.peak(device=device).peak_bytes for device in BOTH] == theirs[-1]
        assert list(run.ops().groupby("device")["peak_bytes"].max()) == theirs[-1]
        products = run.ops(device=BOTH[0]).query("op == 'aten::linear'")
        assert list(products["module"]) == [f"{number}.0" for number in range(on_first)]
    assert theirs[1][0] - theirs[3][0] >= 2 * SQUARE <= theirs[3][1] - theirs[1][1]


def test_only_the_devices_that_are_asked_for_are_read_or_reset(monkeypatch):
    for device in BOTH:
        empty(MIB, device)
    before, read, stats = peaks(), set(), torch._C._cuda_memoryStats
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_memoryStats", lambda index: read.add(index) or stats(index))
        assert track(lambda: None, devices=[]).steps()["peak_bytes"].isna().all()
        assert read == set()
        assert list(track(lambda: None, devices=["cuda:1"]).steps()["device"]) == ["cuda:1"]
        assert read == {1}
    assert peaks() == [before[0], torch.cuda.memory_allocated(1)]


class Spiky(nn.Linear):
    """Its peak is in forward, where only the allocator's counters see it."""

    def forward(self, inputs):
        empty(256 * MIB, inputs.device)
        return super().forward(inputs)


@pytest.fixture
def replicated():
    return Spiky(256, 256, device=BOTH[0]), torch.ones(512, 256, device=BOTH[0])


@pytest.mark.parametrize("form", ["class", "function", "no_grad"])
def test_data_parallel_has_torchs_peaks_and_the_profiler_says_what_it_lacks(replicated, form, engine):
    (model, batch), theirs = replicated, []

    def work():
        if form == "function":
            nn.parallel.data_parallel(model, batch, [0, 1]).sum().backward()
        else:
            with torch.set_grad_enabled(form == "class"):
                nn.DataParallel(model, [0, 1])(batch)
        theirs.extend(peaks())

    run, messages = track_with_messages(work, model, steps=2, devices=BOTH)
    assert ["DataParallel" in message for message in messages] == ([] if engine == "native" else [True])
    assert ("DataParallel" in run.summary()) == (engine == "profiler")
    assert list(run.steps()["peak_bytes"]) == theirs
    assert run.steps()["peak_exact"].all()


def test_without_resets_no_peak_from_the_profilers_trace_of_data_parallel_is_exact(replicated, on_profiler):
    model, batch = nn.DataParallel(replicated[0], [0, 1]), replicated[1]
    for device in BOTH:
        empty(1024 * MIB, device)  # so the counters have a higher peak, and cannot tell
    run, _ = track_with_messages(
        lambda: model(batch).sum().backward(), model, reset_peaks=False, devices=BOTH
    )
    assert not run.steps()["peak_exact"].any()
    assert not run.epochs()["peak_exact"].any()
    assert "at least" in str(run.peak())


def test_data_parallel_on_one_device_is_traced_in_full(replicated):
    model, batch = nn.DataParallel(replicated[0], [0]), replicated[1]
    run = track(lambda: model(batch).sum().backward(), model, devices=BOTH[:1])
    assert run.peak().op == "aten::empty"
