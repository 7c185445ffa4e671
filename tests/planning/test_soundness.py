"""Under a plan, gradients are the same bit for bit, or `backward()` raises."""

import copy
import gc
import pickle
import random
import threading
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from memcallbacks.errors import MemcallbacksWarning, PlanError, RecomputeError
from memcallbacks.planning.checkpoints import plan_checkpoints
from memcallbacks.planning.recompute import fingerprints
from memcallbacks.planning.recompute.fingerprints import Fingerprint
from memcallbacks.planning.recompute.safety import bare_model
from memcallbacks.planning.recompute.snapshots import Snapshot
from tests.planning import models
from tests.planning.harness import as_bytes, outcome, recompute
from tests.planning.models import Lambda, stack, supervised

both_levels = pytest.mark.parametrize("level", ["module", "op"])
differs = partial(pytest.raises, RecomputeError, match="other tensors than the first")


@pytest.fixture
def as_a_device(monkeypatch):
    """Has CPU tensors checked as a GPU's are. The simulated GPU has no values to check."""
    monkeypatch.setattr(fingerprints, "is_on_host", lambda tensor: False)


@pytest.fixture(params=["cpu", "as a device"])
def anywhere(request):
    if request.param != "cpu":
        request.getfixturevalue("as_a_device")


def one_block(layer):
    return supervised(stack(lambda: layer, depth=1), 64, 32)


def assert_exact(build, spans=(["0"],)):
    """Trains two equal models, as a step may change more than `outcome` puts back."""
    torch.manual_seed(0)
    expected = outcome(*build(), steps=3)
    torch.manual_seed(0)
    model, loss, batch = build()
    with recompute(model, *spans):
        assert outcome(model, loss, batch, steps=3) == expected


# What is put back


@pytest.mark.parametrize("lives_in", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["hook", "pre-hook", "global"])
def test_a_replay_has_the_hooks_of_its_forward_pass(kind, lives_in):
    def build():
        model, loss, batch = one_block(nn.GELU())
        layer = model[0][1]
        register = {
            "hook": lambda: layer.register_forward_hook(lambda _, args, y: y + torch.randn_like(y)),
            "pre-hook": lambda: layer.register_forward_pre_hook(lambda _, args: 2 * args[0]),
            "global": lambda: register_module_forward_hook(lambda m, args, y: 2 * y if m is layer else y),
        }[kind]

        def hooked(batch):
            with register() if lives_in == "forward" else nullcontext():
                result = loss(batch)
            with register() if lives_in == "backward" else nullcontext():
                result.backward(retain_graph=True)
            return result

        return model, hooked, batch

    assert_exact(build)


@dataclass(slots=True)
class Slotted:
    source: object


class Drawing(nn.Module):
    def __init__(self, source, draw):
        super().__init__()
        self.source, self.draw = source, draw

    def forward(self, x):
        return torch.sin(x * float(self.draw(self.source)))


def advance(array):
    array += 1
    return array[0]


SOURCES = {
    "Random": lambda: (random.Random(0), lambda rng: rng.random()),
    "Generator": lambda: (np.random.default_rng(0), lambda rng: rng.random()),
    "RandomState": lambda: (np.random.RandomState(0), lambda rng: rng.randn()),
    "torch": lambda: ([torch.Generator().manual_seed(0)], lambda rngs: torch.rand((), generator=rngs[0])),
    "nested": lambda: (
        SimpleNamespace(a={"b": Slotted(random.Random(0))}),
        lambda s: s.a["b"].source.random(),
    ),
    "method": lambda: (partial(random.Random(0).uniform, 0, 1), lambda draw: draw()),
    "deque": lambda: (deque(range(1, 9)), deque.popleft),
    "array": lambda: (np.zeros(2), advance),
    "at first empty": lambda: ([], lambda seen: seen.append(0) or len(seen)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_what_a_module_draws_from_is_put_back_and_moves_once(source):
    assert_exact(lambda: one_block(Drawing(*SOURCES[source]())))


class Given(nn.Module):
    def forward(self, x, rng):
        return torch.sin(x * rng.random()).sin()


def test_a_generator_among_the_arguments_is_put_back():
    def build():
        model, rng = nn.Sequential(Given(), nn.Linear(4, 4)), np.random.default_rng(0)
        return model, lambda x: model[0](model[1](x), rng=rng).sum(), torch.randn(4, 4)

    assert_exact(build)


@pytest.mark.parametrize("config", [SimpleNamespace, lambda: Slotted(1.0)], ids=["dict", "slots"])
def test_a_shared_config_may_change_before_backward(config):
    def build():
        shared = config()
        shared.source = 1.0
        model, loss, batch = one_block(Drawing(shared, lambda shared: shared.source))

        def annealed(batch):
            result = loss(batch)
            shared.source *= 0.9
            return result

        return model, annealed, batch

    assert_exact(build)


def test_an_object_that_threads_share_is_left_alone():
    shared = SimpleNamespace(lock=threading.Lock(), count=0)
    snapshot = Snapshot([shared])
    shared.count = 1
    with snapshot.restored():
        assert shared.count == 1


def test_a_snapshot_of_many_containers_adds_few_objects_and_puts_each_back():
    """Each object that outlives a forward pass brings the next full garbage collection nearer."""
    held = [[{"n": n}, [n, [], "x"], {n}, {}] for n in range(100)]
    expected, before = copy.deepcopy(held), len(gc.get_objects())
    snapshot = Snapshot([held])
    assert len(gc.get_objects()) < before + 50

    held[3][0]["m"] = held[3][0].pop("n")
    held[4][1][1].append(held[5][2].pop())
    held[6][3]["new"] = held.pop()
    changed = copy.deepcopy(held)
    with snapshot.restored():
        assert held == expected
        held[7][1].clear()
    assert held == changed


def test_a_number_that_only_backward_uses_is_that_of_the_forward_pass():
    def build():
        scale = [1.0]
        model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), Lambda(lambda x: x.sin() * scale[0])))

        def loss(batch):
            result = model(batch).sum()
            scale[0] += 1
            return result

        return model, loss, torch.randn(4, 4)

    assert_exact(build)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(32))
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x):
        return x.sin() * (self.mask if self.training else self.weight)


@pytest.mark.parametrize("training", [True, False], ids=["buffer", "weight"])
def test_a_write_that_only_backward_sees_has_the_effect_that_it_has_without_a_plan(training):
    def build():
        model = nn.Sequential(nn.Sequential(nn.Linear(32, 32), layer := Masked())).train(training)

        def loss(batch):
            result = model(batch).sum()
            layer.mask.data.add_(1)
            layer.weight.data = layer.weight.data + 1
            return result

        return model, loss, torch.randn(8, 32)

    assert_exact(build)


class Averaging(nn.Module):
    """Keeps statistics in a parameter, as some vector quantisers do."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(), 0.1)
        return x.sin()


def test_a_module_that_writes_through_data_is_planned_around():
    model, loss, batch = supervised(stack(Averaging, depth=2), 256, 32)
    assert "0.1 changes its own state in place" in str(plan_checkpoints(model, loss, batch))


class Noting(nn.Module):
    def forward(self, x, notes):
        notes.last = x.sin()
        return notes.last.sin()


def test_a_module_that_leaves_tensors_in_an_argument_is_planned_around():
    model = nn.Sequential(nn.Linear(4, 4), Noting())
    plan = plan_checkpoints(model, lambda x: model[1](model[0](x), SimpleNamespace()).sum(), torch.ones(4))
    assert "1: it leaves tensors in an object" in str(plan)


# What is noticed

WRITES = {
    "weight": lambda model, batch: model[0][0].weight.data[3, 5].add_(1e-3),
    "bias": lambda model, batch: model[0][0].bias.detach().numpy().__imul__(2),
    "input": lambda model, batch: batch.numpy().__setitem__((77, 7), 0),
}


@both_levels
def test_a_write_past_autograd_is_noticed_in_any_step(level, anywhere):
    model, loss, batch = models.mlp(3, rows=256)
    with plan_checkpoints(model, loss, batch, level=level).apply(model):
        for write in WRITES.values():
            loss(batch).backward()
            result = loss(batch)
            write(model, batch)
            with differs():
                result.backward()


def test_every_way_of_going_backward_raises_every_time(anywhere):
    model, loss, batch = one_block(nn.GELU())
    with recompute(model, ["0"]):
        result = loss(batch)
        WRITES["weight"](model, batch)
        with differs():
            torch.autograd.grad(result, model[0][0].bias, retain_graph=True)
        with differs():
            result.backward()
        loss(batch).backward()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_one_other_element_in_a_mask_or_an_index_is_noticed(dtype):
    places = iter([0, 0, 0, 1])

    def pick(x):
        mask = torch.zeros(x.shape, dtype=dtype)
        mask[next(places), 9] = 1
        return x.gather(0, mask) if dtype is torch.int64 else x * mask

    model, loss, batch = supervised(nn.Sequential(nn.Linear(32, 32), Lambda(pick)), 64, 32)
    with recompute(model, ["0", "1"]):
        loss(batch).backward()
        with differs():
            loss(batch).backward()


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[:, 3:40],
    "every other": lambda x: x[1::2, 1::2],
    "expanded": lambda x: x[5].expand(3, -1),
    "odd": lambda x: x.flatten()[1:1000],
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fingerprint_covers_a_tensor_and_nothing_around_it(layout, dtype, anywhere):
    whole = torch.randint(1, 99, (96, 64)).to(dtype)
    tensor = LAYOUTS[layout](whole)
    inside = set(LAYOUTS[layout](torch.arange(whole.numel()).view_as(whole)).flatten().tolist())
    for place in (0, min(inside), max(inside), *random.Random(0).sample(range(whole.numel()), 20)):
        before = Fingerprint(tensor)
        whole.view(-1)[place] += 1
        assert before.matches(Fingerprint(tensor)) == (place not in inside)


@pytest.mark.parametrize("change", [torch.neg, lambda x: 2 * x, lambda x: x.flip(0), lambda x: x.roll(1, 0)])
def test_a_fingerprint_sees_changes_that_cancel_in_a_plain_sum(change, anywhere):
    tensor = torch.randn(512, 1024)
    assert not Fingerprint(tensor).matches(Fingerprint(change(tensor)))
    tensor.untyped_storage().resize_(0)  # as FSDP does
    Fingerprint(tensor)


# What must not raise


def test_an_overflow_is_no_difference(anywhere):
    model, loss, batch = one_block(Lambda(lambda x: (x.half() * 1e6).sin().float()))
    with recompute(model, ["0"]):
        loss(batch).backward()
    assert model[0][0].weight.grad.isnan().any()


class WithScratch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.tensor(next(WithScratch.leftovers)), x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1].cos()


def test_what_a_kernel_leaves_unwritten_is_no_difference(anywhere):
    WithScratch.leftovers = iter(range(99))
    assert_exact(lambda: one_block(Lambda(WithScratch.apply)))

    def ctc(x):
        torch.full((4, 16, 5), next(WithScratch.leftovers) + 0.5)  # what the next allocation will find
        scores = x.view(16, 4, 32).log_softmax(2)
        return F.ctc_loss(scores, torch.ones(4, 2, dtype=torch.long), [16, 9, 6, 5], [2, 2, 1, 1])

    assert_exact(lambda: one_block(Lambda(ctc)))


def wobbling(size, before=lambda x: x):
    """Stands for a kernel that rounds differently each time."""
    errors = iter(range(99))
    return one_block(Lambda(lambda x: before(x) * (1 + size * next(errors))))


def test_on_a_device_a_small_difference_warns_and_a_large_one_raises(as_a_device):
    model, loss, batch = wobbling(0.01)
    with recompute(model, ["0"]), pytest.warns(MemcallbacksWarning, match="not deterministic"):
        loss(batch).backward()
    model, loss, batch = wobbling(0.5)
    with recompute(model, ["0"]), differs():
        loss(batch).backward()


def test_any_difference_raises_under_deterministic_algorithms(anywhere, request):
    model, loss, batch = wobbling(1e-6)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with recompute(model, ["0"]), differs():
        loss(batch).backward()


def test_on_the_cpu_only_threads_that_add_in_any_order_excuse_a_difference(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, loss, batch = wobbling(1e-6, lambda x: x.index_put((torch.zeros(64).long(),), x, accumulate=True))
    with recompute(model, ["0"]), pytest.warns(MemcallbacksWarning, match="not deterministic"):
        loss(batch).backward()
    model, loss, batch = wobbling(1e-6)
    with recompute(model, ["0"]), differs():
        loss(batch).backward()


# Tensor subclasses


class Tagged(torch.Tensor):
    """As MONAI's MetaTensor: results inherit attributes, and some methods have signatures of their own."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        source = next((arg for arg in args if isinstance(arg, Tagged)), None)
        if isinstance(result, Tagged) and source is not None and result is not source:
            result.meta = dict(source.meta)
        return result

    def new_empty(self, size, dtype=None):
        return super().new_empty(size=tuple(size), dtype=dtype)


@both_levels
def test_a_tensor_subclass_keeps_its_class_and_attributes(level):
    model, loss, batch = supervised(stack(lambda: Lambda(lambda x: torch.sin(x * x.meta["gain"]))), 256, 32)
    batch = batch.as_subclass(Tagged)
    batch.meta = {"gain": 3, "affine": torch.eye(4)}
    expected = outcome(model, loss, batch)
    plan = plan_checkpoints(model, loss, batch, level=level)
    assert plan.recomputed
    with plan.apply(model):
        assert outcome(model, loss, batch) == expected
        assert model(batch).meta["gain"] == 3


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return 2 * func(*args) if func is torch.sin else func(*args, **kwargs or {})


def test_a_replay_runs_under_the_function_modes_of_its_forward_pass():
    def build():
        model, loss, batch = one_block(Lambda(torch.sin))

        def doubled(batch):
            with Doubling():
                return loss(batch)

        return model, doubled, batch

    assert_exact(build)


# Hugging Face's cache


def cache_of(output):
    return next((output[name] for name in ("cache", "past_key_values") if name in output), None)


def is_cached(model, batch, **options):
    return hasattr(cache_of(model(batch, **options)), "get_seq_length")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("build", [models.llama, models.gpt])
def test_gradients_without_the_cache_are_those_with_it(build, attention):
    if (build, attention) == (models.llama, "sdpa"):
        pytest.importorskip(
            "transformers", "5", "version 4 rounds grouped attention differently with a cache"
        )
    model, loss, batch = build(use_cache=True, attn_implementation=attention)
    expected = outcome(model, loss, batch)
    with recompute(model, ["model.layers.0" if build is models.llama else "transformer.h.0"]):
        assert outcome(model, loss, batch) == expected
        assert not is_cached(model, batch)


@both_levels
def test_a_model_plans_with_its_cache_on(level):
    model, loss, batch = models.gpt(layers=1, use_cache=True)
    expected = outcome(model, loss, batch)
    plan = plan_checkpoints(model, loss, batch, level=level)
    assert plan.recomputed
    with plan.apply(model):
        assert outcome(model, loss, batch) == expected
        assert not is_cached(model, batch)


def test_the_cache_is_off_only_in_training_under_a_plan():
    model, loss, batch = models.llama()
    plan = plan_checkpoints(outer := nn.ModuleList([model]), loss, batch, budget="1TiB")
    assert not plan.recomputed
    with plan.apply(outer):
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert each.config.use_cache
            assert not is_cached(each, batch)
        with torch.no_grad():
            assert is_cached(model, batch)
        assert is_cached(model.eval(), batch)
    assert is_cached(model.train(), batch)


def test_a_model_that_an_earlier_release_pickled_keeps_its_cache():
    model, _, batch = models.llama()
    with recompute(model, ["model.layers.0.mlp"]):
        recomputer = model.forward.interceptor
        state = recomputer.__getstate__()
        del state["cache_off"]
        recomputer.__setstate__(state)
        assert is_cached(model, batch)


def test_a_step_that_uses_the_cache_raises_or_is_exact():
    model, _, batch = models.llama()

    def in_halves(batch, **options):
        cache = cache_of(model(batch[:, :32], **options))
        return model(batch[:, 32:], None, None, cache, labels=batch[:, 32:].contiguous()).loss

    asked = partial(in_halves, use_cache=True)
    expected = outcome(model, asked, batch)
    with recompute(model, ["model.layers.0", "model.layers.1.mlp"]), pytest.warns(match="given a cache"):
        assert outcome(model, asked, batch) == expected
        with pytest.raises(PlanError, match="use_cache=True"):
            in_halves(batch)
        with pytest.raises(PlanError, match="use_cache=True"):
            cache_of(model(batch)).get_seq_length()


@pytest.mark.parametrize(
    "options",
    [{"position_ids": torch.arange(64)[None] % 16}, {"return_dict": False}],
    ids=["packed", "tuple"],
)
def test_outputs_keep_their_values_and_their_places(options):
    model, _, batch = models.llama()

    def outputs():
        output = model.model(batch, output_hidden_states=True, **options)
        return as_bytes(output[0]), as_bytes(output[2][-1])

    expected = outputs()
    with recompute(model, ["model.layers.0.mlp"]):
        assert outputs() == expected


def test_a_model_that_rounds_differently_without_its_cache_keeps_it():
    from transformers import T5Config, T5ForConditionalGeneration

    def build():
        config = T5Config(vocab_size=64, d_model=32, d_ff=64, d_kv=8, num_layers=1, decoder_start_token_id=0)
        model = T5ForConditionalGeneration(config).train()
        return model, lambda batch: model(batch, labels=batch).loss, torch.randint(64, (3, 50))

    assert_exact(build, [["encoder.block.0"]])


def test_layers_that_are_given_a_cache_are_planned_around():
    model, _, batch = models.gpt(layers=1)
    plan = plan_checkpoints(model, lambda batch: model(batch, labels=batch, use_cache=True).loss, batch)
    assert "attn: it is given a cache" in str(plan)


def test_a_replay_of_a_whole_wrapped_model_has_the_cache_off_too():
    def build():
        inner, _, batch = models.llama(attn_implementation="eager")
        model = nn.Sequential(nn.Sequential(inner))
        return model, lambda batch: model(batch).logits.square().mean(), batch

    assert_exact(build)


# Compiled models


@pytest.mark.parametrize("name", ["forward", "training_step", "_compiler_ctx"])
def test_a_compiled_method_is_refused(name):
    model = nn.Sequential(nn.Linear(4, 4))
    setattr(model, name, {} if name == "_compiler_ctx" else torch.compile(model.forward, backend="eager"))
    with pytest.raises(PlanError, match="compiled"):
        bare_model(model)
    setattr(model, name, None if name == "_compiler_ctx" else torch.compiler.disable(model[0].forward))
    assert bare_model(model) is model
