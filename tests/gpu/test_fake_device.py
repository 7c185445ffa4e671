"""The real tracker and the real profiler, on a fake CUDA allocator."""

import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker
from tests.gpu.fake_cuda import TOTAL, FakeLayer, on_autograd_thread, on_plain_thread, op, train_step
from tests.gpu.tracking import mib, track
from tests.support import MIB


def by_op(run, column):
    ops = run.ops()
    return dict(zip(ops["op"], mib(ops[column]), strict=True))


def test_steps_have_levels_and_exact_peaks_traced_or_not(fake_cuda):
    model = nn.Sequential(FakeLayer(fake_cuda[1]), FakeLayer(fake_cuda[1]))
    steps = track(lambda: train_step(model), model, steps=3, trace=[1]).steps()
    assert list(steps["device"]) == ["cuda:1"] * 3
    assert list(steps["traced"]) == [False, True, False]
    assert mib(steps["start_bytes"]) == mib(steps["allocated_bytes"]) == mib(steps["active_bytes"]) == [4] * 3
    assert mib(steps["peak_bytes"]) == [2 * 2 + 2 * 4 + 4] * 3
    assert steps["peak_exact"].all()
    assert mib(steps["reserved_bytes"]) == [mib(steps["peak_reserved_bytes"])[-1]] * 3
    assert steps["reserved_bytes"].iloc[-1] == torch.cuda.memory_reserved(1)
    assert list(steps["device_total_bytes"]) == [TOTAL] * 3


def test_backward_on_a_second_thread_has_its_phase_module_and_levels(fake_cuda):
    model = nn.Sequential(FakeLayer(fake_cuda[0]), FakeLayer(fake_cuda[0], output=2 * MIB))
    run = track(lambda: train_step(model), model)
    ops = run.ops().query("alloc_bytes > 0")
    assert list(ops["label"]) == [
        *("0.forward.mm_1", "1.forward.mm_1"),
        *("1.backward.mm_backward_1", "0.backward.mm_backward_1"),
    ]
    assert mib(ops["alloc_bytes"]) == [4, 2, 2, 4]
    assert mib(ops["workspace_bytes"]) == [2, 2, 0, 0]
    assert mib(ops["allocated_bytes"]) == mib(ops["active_bytes"]) == [8, 10, 12, 12]
    assert mib(ops["reserved_bytes"]) == [20] * 4
    assert mib(run.modules().set_index("module")["activation_bytes"]) == [6, 4, 2]


def test_sizes_are_those_of_blocks_and_the_step_has_the_allocators_extras(fake_cuda):
    device = fake_cuda[0]
    device.malloc(512)

    def work():
        with op("aten::small"):
            device.malloc(1000)
        with op("aten::large"):
            device.malloc(11 * MIB + 512)  # too little of its 12 MiB segment is left to split off
        device.retries += 2
        fake_cuda.pinned = 8 * MIB

    run = track(work)
    assert list(run.ops()["alloc_bytes"]) == [1024, 12 * MIB]
    step = run.steps().iloc[0]
    assert step["rounding_bytes"] == 24 + MIB - 512
    assert step["inactive_split_bytes"] == 2 * MIB - 512 - 1024
    assert step["alloc_retries"] == 2
    if hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        assert step["pinned_bytes"] == 8 * MIB
    else:
        assert run.steps()["pinned_bytes"].isna().all()
    assert run.steps()[["outside_bytes", "device_used_bytes"]].isna().all(axis=None)


def deferred_free(device):
    device.busy_streams.add(7)
    with op("aten::make"):
        block = device.malloc(12 * MIB)
    block.record_stream(7)
    with op("aten::drop"):
        block.free()
    with op("aten::meanwhile"):
        device.malloc(2 * MIB)
    device.busy_streams.clear()
    with op("aten::later"):
        device.malloc(2 * MIB)


ALLOCATED = {"aten::make": 14, "aten::drop": 2, "aten::meanwhile": 4, "aten::later": 6}
ACTIVE = {"aten::make": 14, "aten::drop": 14, "aten::meanwhile": 16, "aten::later": 6}


def test_a_deferred_free_stays_active_until_its_stream_is_done(fake_cuda):
    fake_cuda[0].malloc(2 * MIB, stream=3)
    run = track(lambda: deferred_free(fake_cuda[0]))
    assert by_op(run, "allocated_bytes") == ALLOCATED
    assert by_op(run, "active_bytes") == ACTIVE
    assert mib(run.steps()["peak_active_bytes"]) == [16]
    assert not torch._C._cuda_isHistoryEnabled()


def test_a_deferred_free_that_the_very_next_allocation_completes(fake_cuda):
    block = fake_cuda[0].malloc(12 * MIB)
    block.record_stream(7)

    def work():
        with op("aten::drop"):
            block.free()
        with op("aten::next"):
            fake_cuda[0].malloc(2 * MIB)

    assert by_op(track(work), "active_bytes") == {"aten::drop": 12, "aten::next": 2}


@pytest.mark.parametrize("outlasts_step", [True, False])
def test_a_block_that_waits_from_before_the_step_is_counted_or_active_is_null(fake_cuda, outlasts_step):
    device = fake_cuda[0]
    device.busy_streams.add(7)
    block = device.malloc(11 * MIB + 512)
    block.record_stream(7)
    block.free()

    def work():
        with op("aten::first"):
            device.malloc(MIB)
        device.busy_streams.discard(0 if outlasts_step else 7)
        with op("aten::second"):
            device.malloc(MIB)

    assert list(by_op(track(work), "active_bytes").values()) == ([13, 14] if outlasts_step else [None, 2])


def test_the_users_history_is_read_and_left_as_it_was(fake_cuda):
    fake_cuda.initialized = True
    torch.cuda.memory._record_memory_history(max_entries=500)
    fake_cuda[0].malloc(12 * MIB).free()
    fake_cuda[0].malloc(2 * MIB, stream=3)
    before = list(fake_cuda[0].history)
    assert by_op(track(lambda: deferred_free(fake_cuda[0])), "active_bytes") == ACTIVE
    assert fake_cuda.max_entries == 500
    assert fake_cuda[0].history[: len(before)] == before


def test_active_is_null_where_the_users_history_is_too_short(fake_cuda):
    fake_cuda[0].malloc(2 * MIB, stream=3)
    torch.cuda.memory._record_memory_history(max_entries=2)
    run = track(lambda: deferred_free(fake_cuda[0]))
    assert by_op(run, "allocated_bytes") == ALLOCATED
    assert run.ops()["active_bytes"].isna().all()


def test_a_history_that_the_user_turns_on_within_a_traced_step_is_theirs(fake_cuda):
    fake_cuda[0].malloc(MIB)

    def work():
        fake_cuda[0].malloc(100)
        if not torch._C._cuda_isHistoryEnabled():
            torch.cuda.memory._record_memory_history(max_entries=77)
        fake_cuda[0].malloc(200)

    track(work)
    assert fake_cuda.max_entries == 77
    assert [entry["size"] for entry in fake_cuda[0].history] == [200]


def test_nothing_stays_installed_after_an_exception(fake_cuda):
    fake_cuda[0].malloc(MIB)
    before = dict(vars(torch._C))
    with pytest.raises(ZeroDivisionError):
        track(lambda: 1 / 0)
    assert {name: vars(torch._C)[name] for name in before} == before
    assert not torch._C._cuda_isHistoryEnabled()


def test_levels_include_what_an_unrecorded_thread_allocates(fake_cuda):
    device = fake_cuda[0]
    device.malloc(2 * MIB)

    def work():
        with op("aten::before"):
            device.malloc(2 * MIB)
        on_plain_thread(lambda: device.malloc(12 * MIB))
        with op("aten::after"):
            device.malloc(2 * MIB)

    run = track(work)
    assert (
        by_op(run, "allocated_bytes") == by_op(run, "active_bytes") == {"aten::before": 4, "aten::after": 18}
    )
    assert run.tensors()["size_bytes"].sum() == 18 * MIB


def test_bytes_per_stream(fake_cuda):
    device = fake_cuda[0]
    device.malloc(2 * MIB, stream=5)
    older = device.malloc(12 * MIB, stream=9)

    def work():
        passing = [device.malloc(4 * MIB), device.malloc(4 * MIB, stream=5)]
        for block in (older, *passing):
            block.free()

    run = track(work)
    assert dict(zip(run.streams()["stream"], mib(run.streams()["size_bytes"]), strict=True)) == {
        9: 12,
        5: 6,
        0: 4,
    }
    assert list(run.streams(at="end")["stream"]) == [5]


@pytest.mark.parametrize("size", [8_519_680, 32 * MIB])
def test_cublas_workspaces_are_filed_as_such_in_later_steps_too(fake_cuda, size):
    device = fake_cuda[0]
    device.malloc(32 * MIB)  # a tensor of the same size
    threads = []

    def product(thread):
        with op("aten::mm"):
            result = device.malloc(32 * MIB)
            if thread not in threads:
                threads.append(thread)
                device.malloc(size)
        return result

    def work():
        product("main").free()
        on_autograd_thread(lambda: product("autograd"))  # its result is kept

    run = track(work, steps=2)
    for step in (0, 1):
        assert (
            run.breakdown("end", step=step).set_index("category").loc["workspace", "size_bytes"] == 2 * size
        )


def test_moving_layers_between_two_devices_changes_both_peaks(fake_cuda):
    model = nn.Sequential(*(FakeLayer(fake_cuda[0]) for _ in range(4)))
    peaks = []
    for on_first in (3, 1):
        for number, layer in enumerate(model):
            layer.move(fake_cuda[0 if number < on_first else 2])
        run = track(lambda: train_step(model), model, steps=2, trace=[0])
        peaks.append({device: run.peak(device=device).peak_bytes / MIB for device in ("cuda:0", "cuda:2")})
        assert set(run.steps()["device"]) == {"cuda:0", "cuda:2"}
        made = run.ops(device="cuda:0").query("alloc_bytes > 0")
        assert set(made["module"]) == set(map(str, range(on_first)))
    three, one = 3 * (2 + 4) + 4, (2 + 4) + 4
    assert peaks == [{"cuda:0": three, "cuda:2": one}, {"cuda:0": one, "cuda:2": three}]


def test_lightning_logs_each_device_and_the_highest(fake_cuda):
    lightning = pytest.importorskip("lightning.pytorch")
    from memcallbacks import MemoryTrackerCallback

    fake_cuda.initialized = True  # Lightning counts the devices

    class Split(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(FakeLayer(fake_cuda[index]) for index in (0, 1, 1)))
            self.automatic_optimization = False

        def training_step(self, batch):
            train_step(self.layers)

        def configure_optimizers(self):
            return []

    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    callback = MemoryTrackerCallback(verbose=False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[callback], **quiet)
    trainer.fit(Split(), torch.utils.data.DataLoader(range(2)))
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    for name in ("peak_mib", "epoch_peak_mib"):
        assert [logged[f"memory/train/{device}{name}"] for device in ("cuda0/", "cuda1/", "")] == [10, 16, 16]


def test_without_resets_the_users_peak_stands_and_lower_ones_are_bounds_unless_traced(fake_cuda):
    fake_cuda[0].malloc(2 * MIB)
    sizes = iter([40 * MIB, 12 * MIB, 12 * MIB])
    run = track(lambda: fake_cuda[0].malloc(next(sizes)).free(), steps=3, reset_peaks=False, trace=[2])
    assert mib(run.steps()["peak_bytes"]) == [42, 2, 14]
    assert list(run.steps()["peak_exact"]) == [True, False, True]
    assert torch.cuda.max_memory_allocated(0) == 42 * MIB


def test_a_peak_survives_the_users_own_reset(fake_cuda):
    fake_cuda[0].malloc(2 * MIB)
    sizes, theirs = iter([40 * MIB, 12 * MIB]), []

    def work():
        fake_cuda[0].malloc(next(sizes)).free()
        torch.cuda.reset_peak_memory_stats(0)
        theirs.append(torch.cuda.max_memory_allocated(0))

    steps = track(work, steps=2, trace="none").steps()
    assert mib(steps["peak_bytes"]) == [42, 14]
    assert steps["peak_exact"].all()
    assert theirs == [2 * MIB] * 2


@pytest.mark.parametrize("trace", ["all", "none"])
def test_devices_that_are_first_used_within_a_step(fake_cuda, trace):
    """The fake fails any call that comes before its first allocation."""
    with MemoryTracker(trace=trace) as tracker, tracker.epoch():
        for index in (1, 0):
            with tracker.step(), tracker.region("first use"), op("aten::make"):
                fake_cuda[index].malloc(12 * MIB)
    run = tracker.results
    steps = run.steps()
    assert list(zip(steps["step"], steps["device"], strict=True)) == [
        (0, "cuda:1"),
        (1, "cuda:0"),
        (1, "cuda:1"),
    ]
    assert mib(steps["start_bytes"]) == mib(steps["start_reserved_bytes"]) == [0, 0, 12]
    assert mib(steps["peak_bytes"]) == [12] * 3
    assert steps["peak_exact"].all()
    assert mib(run.epochs()["delta_bytes"]) == [12, 12]
    assert mib(run.regions()["delta_bytes"]) == [12, 12, 0]
    if trace == "all":
        assert list(run.ops()["device"]) == ["cuda:1", "cuda:0"]
        assert mib(run.ops()["active_bytes"]) == [None, 12]  # the history cannot be on before CUDA is


def test_only_the_devices_that_are_asked_for_are_read_or_reset(fake_cuda):
    for index in (0, 1):
        fake_cuda[index].malloc(12 * MIB).free()
    assert track(lambda: None, devices=[]).steps()["peak_bytes"].isna().all()
    assert fake_cuda.reads == 0
    assert list(track(lambda: None, devices=["cuda:1"]).steps()["device"]) == ["cuda:1"]
    assert [torch.cuda.max_memory_allocated(index) for index in (0, 1)] == [12 * MIB, 0]


def test_a_failed_allocation_that_a_library_catches_does_not_end_tracing(fake_cuda):
    """cuDNN tries workspaces until one fits, and each failure is an event of its own."""
    fake_cuda[0].malloc(2 * MIB)

    def work():
        with op("aten::conv2d"):
            with pytest.raises(RuntimeError):
                torch.empty(2**60, dtype=torch.uint8)
            fake_cuda[0].malloc(2 * MIB)

    assert mib(track(work, steps=2).ops()["allocated_bytes"]) == [4, 6]
