"""The planners on CUDA, against torch's own counters."""

import gc
import itertools
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from memcallbacks import MemoryTracker, load, max_batch_size, plan_checkpoints, plan_split
from memcallbacks.errors import MemcallbacksWarning, PlanError
from tests.support import MIB

pytestmark = pytest.mark.gpu

GIB = 1024 * MIB


@pytest.fixture(autouse=True)
def emptied_cache():
    torch.cuda.empty_cache()
    yield
    gc.collect()
    torch.cuda.empty_cache()


def mlp(width=256, depth=16):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))


def transformer(width=768, depth=3):
    layers = (
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True) for _ in range(depth)
    )
    return nn.Sequential(*layers)


def vision(name):
    return getattr(pytest.importorskip("torchvision").models, name)()


class Training:
    """A model on the GPU, with its loss and AdamW."""

    def __init__(self, build, *, bf16=False, **adam):
        with torch.device("cuda"):
            self.model = build()
        self.optimizer, self.bf16 = torch.optim.AdamW(self.model.parameters(), **adam), bf16

    def loss(self, batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.bf16):
            return self.model(batch).float().square().mean()

    def step(self, batch):
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        self.optimizer.step()

    def peak(self, batch):
        self.step(batch)
        torch.cuda.reset_peak_memory_stats()
        self.step(batch)
        return torch.cuda.max_memory_allocated()

    def plan(self, batch, **options):
        return plan_checkpoints(self.model, self.loss, batch, optimizer=self.optimizer, **options)

    def tracked(self, *shape):
        batch = zeros(*shape)
        with MemoryTracker(self.model, self.optimizer, trace=[1]) as tracker:
            for _ in range(2):
                with tracker.step(batch=batch):
                    self.step(batch)
        return tracker.results


def zeros(*shape):
    return torch.zeros(shape, device="cuda")


@contextmanager
def limited_to(reserved_bytes):
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(reserved_bytes / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def allocator_settings(settings, default):
    apply = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
    apply(settings)
    try:
        yield
    finally:
        apply(default)


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize(
    ("build", "shape", "bf16"),
    [
        (mlp, (32768, 256), False),
        (lambda: transformer(256, 4), (96, 200, 256), True),
        (lambda: vision("resnet18"), (64, 3, 224, 224), False),
    ],
    ids=["mlp", "transformer", "resnet"],
)
def test_a_plans_peaks_are_within_one_percent(build, shape, bf16, level):
    training, batch = Training(build, bf16=bf16), zeros(*shape)
    plan = training.plan(batch, level=level)

    plain = training.peak(batch)
    with plan.apply(training.model):
        planned = training.peak(batch)
    assert plan.baseline_peak_bytes == pytest.approx(plain, rel=0.01)
    assert plan.predicted_peak_bytes == pytest.approx(planned, rel=0.01)
    assert planned < 0.7 * plain


def test_the_planner_leaves_the_allocators_history_as_it_was():
    training, batch = Training(lambda: mlp(depth=2)), zeros(64, 256)
    training.plan(batch)
    assert not torch._C._cuda_isHistoryEnabled()

    torch.cuda.memory._record_memory_history("all", None, "python", 1)
    try:
        with pytest.warns(MemcallbacksWarning, match="max_entries"):
            training.plan(batch)
        assert torch._C._cuda_isHistoryEnabled()
    finally:
        torch.cuda.memory._record_memory_history(None, None, "python")


@pytest.mark.parametrize("sizes", [(2, 4), (3, 6), (4, 8)], ids=str)
def test_a_plan_from_small_batches_meets_its_budget(sizes):
    training, batch = Training(transformer), zeros(256, 197, 768)
    plan = training.plan(batch, budget=6 * GIB, probe_batches=[batch[:size] for size in sizes])

    with plan.apply(training.model):
        peak = training.peak(batch)
    assert 0.97 * plan.predicted_peak_bytes <= peak <= plan.predicted_peak_bytes <= 6 * GIB
    assert 0.97 * plan.baseline_peak_bytes <= training.peak(batch) <= plan.baseline_peak_bytes


SIZED = {
    "vit": (lambda: vision("vit_b_16"), (3, 224, 224)),
    "transformer": (lambda: transformer(depth=6), (197, 768)),
    "resnet": (lambda: vision("resnet50"), (3, 224, 224)),
    # This one peaks in the sum for a bias, whose scratch no small batch shows.
    "linear": (lambda: nn.Sequential(*(nn.Linear(1024, n) for n in [1024] * 8 + [1])), (16, 1024)),
}


def shares_of_budget(name, sizes=(2, 4), budget=20 * GIB):
    """For each pair of sizes, the real peak at the batch size that follows from them, over the budget."""
    if torch.cuda.mem_get_info()[0] < 1.1 * budget:
        pytest.skip("needs a larger card")
    build, shape = SIZED[name]
    training = Training(build)
    runs = {size: training.tracked(size, *shape) for size in sizes}
    answers = [max_batch_size({n: runs[n] for n in pair}, budget) for pair in itertools.pairwise(sizes)]
    return [training.peak(zeros(answer, *shape)) / budget for answer in answers]


@pytest.mark.parametrize("name", SIZED)
def test_the_largest_batch_fits_and_fills_its_budget(name):
    for share in shares_of_budget(name, (2, 4, 8)):
        assert 0.95 <= share <= 1


def test_the_largest_batch_with_expandable_segments():
    with (
        allocator_settings("expandable_segments:True", "expandable_segments:False"),
        pytest.warns(MemcallbacksWarning, match="expandable"),
    ):
        (share,) = shares_of_budget("transformer")
    assert 0.95 <= share <= 1


def test_the_largest_batch_fits_where_sizes_are_rounded_coarsely():
    with allocator_settings("roundup_power2_divisions:4", "roundup_power2_divisions:1"):
        (share,) = shares_of_budget("transformer")
    assert 1 / 1.25 * 0.95 <= share <= 1


def test_runs_that_lack_requested_sizes_still_answer_with_a_warning(tmp_path):
    training = Training(lambda: mlp(depth=2))
    for size in (64, 128):
        training.tracked(size, 256).save(f"run{size}")
    files = list(tmp_path.glob("run*/rank0/storages/*.parquet"))
    assert 4 in pq.read_table(files[0])["requested_bytes"].to_pylist()  # the loss, in a block of 512 B
    for file in files:
        pq.write_table(pq.read_table(file).drop_columns("requested_bytes"), file)

    with pytest.warns(MemcallbacksWarning, match="Track new runs"):
        assert max_batch_size({size: load(f"run{size}") for size in (64, 128)}, "8GiB") > 128


def test_a_step_that_was_traced_after_it_ended_counts_only_if_it_is_the_higher():
    training = Training(lambda: mlp(depth=2))

    def answer(shares, **options):
        runs = {}
        for size in (64, 128):
            with MemoryTracker(training.model, training.optimizer, **options) as runs[size]:
                for share in shares:
                    with runs[size].step():
                        training.step(zeros(int(size * share), 256))
        return max_batch_size({size: tracker.results for size, tracker in runs.items()}, "8GiB")

    planned = answer([1, 1, 1], trace="all")
    assert answer([1, 1, 1, 1, 0.5]) == planned
    with pytest.warns(MemcallbacksWarning, match="trace='all'"):
        assert answer([1, 1, 1, 1, 64]) < planned / 32


def test_each_stage_of_a_split_is_within_two_percent_of_its_peak_alone():
    """Each device has cuBLAS workspaces of its own, which are 4% of this one's peak or more."""
    torch._C._cuda_clearCublasWorkspaces()
    others = torch.cuda.memory_allocated()
    split = plan_split(Training(lambda: transformer(depth=6)).tracked(2, 197, 768), 2)
    gc.collect()

    peak = Training(transformer).peak(zeros(2, 197, 768).requires_grad_()) - others
    assert split.cuts == ["3"]
    assert list(split.stages["predicted_peak_bytes"]) == pytest.approx([peak, peak], rel=0.02)


def test_a_step_that_has_just_run_can_be_planned_in_the_same_room():
    training, batch = Training(lambda: mlp(4096, 6), fused=True), zeros(256, 4096)
    peak = training.peak(batch)
    with limited_to(torch.cuda.memory_reserved() + 128 * MIB):  # its gradients are 384 MiB
        assert training.plan(batch).baseline_peak_bytes == pytest.approx(peak, rel=0.01)
        estimate = training.plan(batch, probe_batches=[batch[:2], batch[:4]])
    assert estimate.baseline_peak_bytes == pytest.approx(peak, rel=0.03)


def fill_gradients(model):
    """Gradients with known values, which are copied in, so that no kernel has to run."""
    expected = [torch.randn(parameter.shape) for parameter in model.parameters()]
    for parameter, values in zip(model.parameters(), expected, strict=True):
        parameter.grad = values.cuda()
    return expected


def assert_gradients(model, expected):
    for parameter, values in zip(model.parameters(), expected, strict=True):
        assert torch.equal(parameter.grad.cpu(), values)


def test_gradients_come_back_with_their_values_strides_and_ties():
    training = Training(lambda: mlp(64, 4))
    expected = fill_gradients(training.model)
    weight, held, _, bucketed, _, first, frozen, second = training.model.parameters()
    weight.grad = expected[0].t().contiguous().cuda().t()
    original, bucket = held.grad, torch.cat([torch.zeros(8), expected[3]]).cuda()
    bucketed.grad = bucket[8:]
    first.grad, second.grad = torch.stack([expected[5], expected[7]]).cuda()
    frozen.requires_grad_(False)

    training.plan(zeros(8, 64))

    assert_gradients(training.model, expected)
    assert weight.grad.stride() == (1, 64)
    assert held.grad is original
    assert bucketed.grad.data_ptr() == bucket[8:].data_ptr()
    assert second.grad.data_ptr() == first.grad.data_ptr() + 64 * 4


def test_gradients_come_back_after_a_pass_that_filled_the_device():
    training, batch = Training(lambda: mlp(128, 8)), zeros(8, 128)
    expected, seen = fill_gradients(training.model), []

    def greedy(batch):
        seen.extend(parameter.grad for parameter in training.model.parameters())
        hoard = []
        while True:  # the traceback keeps all of it
            hoard.append(zeros(128, 128))

    with limited_to(torch.cuda.memory_reserved() + 8 * MIB), pytest.raises(PlanError, match="does not fit"):
        plan_checkpoints(training.model, greedy, batch)
    assert seen == [None] * 16
    assert_gradients(training.model, expected)


def test_the_gradients_of_a_cuda_graph_keep_their_addresses():
    training, graph = Training(lambda: mlp(64, 2)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for parameter in training.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
    addresses = [parameter.grad.data_ptr() for parameter in training.model.parameters()]

    training.plan(zeros(8, 64))
    assert [parameter.grad.data_ptr() for parameter in training.model.parameters()] == addresses


def test_no_parameter_is_formatted():
    formatted = []

    class Watched(nn.Parameter):
        def __repr__(self):
            formatted.append(self.shape)
            return super().__repr__()

    def build():
        layer = nn.Linear(64, 64)
        layer.weight = Watched(layer.weight.data)
        return nn.Sequential(layer, nn.GELU())

    training, batch = Training(build), zeros(8, 64)
    training.step(batch)
    training.plan(batch)
    assert formatted == []
