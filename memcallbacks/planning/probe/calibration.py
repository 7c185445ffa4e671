"""Times the recomputers on tiny models, to learn what their own work costs on this machine and device."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from memcallbacks.planning.probe.marks import Stopwatch, pace
from memcallbacks.planning.recompute.module_spans import ModuleRecomputer
from memcallbacks.planning.recompute.op_spans import OpRecomputer
from memcallbacks.planning.recompute.patching import Recomputer
from memcallbacks.planning.search.costs import Costs
from memcallbacks.planning.search.problem import ModuleSpan, OpSpan
from memcallbacks.units import MIB

_REPEATS, _ROUNDS = 12, 7
_SHAPE = (2, 8, 72)  # a checksum of fewer numbers takes a shorter path
_LEAST_SECONDS = 1e-6  # noise must not make anything free

# Each makes one autograd node. A sum saves nothing, a sine its input, and a product the weight.
_OPERATORS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "aten::add": torch.add,
    "aten::sin": lambda x, _: x.sin(),
    "aten::mul": torch.mul,
    "aten::view": lambda x, _: x.view(_SHAPE),
}
_ADD, _SIN, _MUL, _VIEW = _OPERATORS

_BALLAST = np.zeros(MIB // 8)
_known: dict[tuple[str, torch.device, str], Costs] = {}  # in paces, as the machine's speed changes


def costs_on(device: torch.device, level: str, at_pace: float) -> Costs:
    """Measured once in a process. It draws no random number, calls no hook and takes under 256 KiB."""
    key = level, device, Stopwatch(device).clock.__qualname__
    if key not in _known:
        # A new thread has none of the caller's modes, autocast, saved-tensor hooks or profiler.
        with ThreadPoolExecutor(1) as pool:
            _known[key] = pool.submit(_calibrate, device, level).result()
    return Costs(*(max(cost * at_pace, _LEAST_SECONDS) for cost in _known[key]))


class _Chain(nn.Module):
    """Some operators, and then some other chains. It avoids `__call__`, and so the user's hooks."""

    def __init__(self, weight: torch.Tensor, operators: list[str], *inner: "_Chain") -> None:
        super().__init__()
        self.operators = operators
        # A layer's state costs more with each parameter, and most layers have two.
        self.weight, self.bias = (nn.Parameter(weight, requires_grad=False) for _ in range(2))
        for index, chain in enumerate(inner):
            self.add_module(str(index), chain)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for name in self.operators:
            x = _OPERATORS[name](x, self.weight)
            if x.is_cpu and x.grad_fn and name != _VIEW:
                _flush_caches()
                x.grad_fn.register_prehook(_flush_caches)
        for chain in self.children():
            x = chain.forward(x)
        return x


def _flush_caches(*_: object) -> None:
    """Real kernels on the CPU push the interpreter out of the caches, which slows it."""
    np.negative(_BALLAST, out=_BALLAST)


class _Trial(NamedTuple):
    """A plan on a chain, and how often it pays each of the `Costs`."""

    recomputer: Recomputer[Any]
    counts: Costs


def _module_trials(weight: torch.Tensor) -> Iterator[_Trial]:
    def trial(chains: list[_Chain], per_span: int = 1, **counts: int) -> _Trial:
        calls = [(str(index), 0) for index in range(len(chains))]
        spans = [ModuleSpan(tuple(calls[n : n + per_span])) for n in range(0, len(calls), per_span)]
        model = _Chain(weight, [], *chains)
        modules = len([*model.modules()]) - 1
        recomputer = ModuleRecomputer(model, spans, {name: 1 for name, _ in calls})
        return _Trial(recomputer, Costs(span=len(spans), call=len(calls), module=modules, **counts))

    n = _REPEATS
    small = [_Chain(weight, [_ADD, _SIN]) for _ in range(n)]
    yield trial(small, saved=n, rebuilt=n)
    yield trial(small, per_span=n, saved=n, rebuilt=n)
    yield trial([_Chain(weight, [], *small)], saved=n, rebuilt=n)
    yield trial([_Chain(weight, [_ADD, _SIN])], saved=1, rebuilt=1)
    yield trial([_Chain(weight, [_ADD, _SIN] * n)], saved=n, rebuilt=n)
    yield trial([_Chain(weight, [_MUL] * 2 * n + [_SIN])], saved=2 * n + 1, rebuilt=1)


def _op_trials(weight: torch.Tensor) -> Iterator[_Trial]:
    def trial(operators: list[str], length: int, n_spans: int = 1, **counts: int) -> _Trial:
        starts = range(0, n_spans * length, length)
        spans = [OpSpan(("", 0), n, n + length - 1, tuple(operators[n : n + length]), ()) for n in starts]
        recomputer = OpRecomputer(_Chain(weight, operators), spans, {"": 1})
        counts |= {"span": n_spans, "call": n_spans * length, "passed": len(operators)}
        return _Trial(recomputer, Costs(saved=operators.count(_SIN), **counts))

    n = 2 * _REPEATS
    yield trial([_ADD, _VIEW] * n, 1)
    yield trial([_SIN, _VIEW] * n, 1)
    yield trial([_ADD] * n, n)
    yield trial([_ADD] * n + [_SIN], n + 1, redone=n, rebuilt=1)
    yield trial([_ADD, _SIN] * _REPEATS, n, redone=n - 1, rebuilt=_REPEATS)
    yield trial([_ADD, _SIN] * _REPEATS, 2, _REPEATS, redone=_REPEATS, rebuilt=_REPEATS)


def _calibrate(device: torch.device, level: str) -> Costs:
    weight = torch.ones(_SHAPE, dtype=torch.float32, device=device)
    trials = list((_module_trials if level == "module" else _op_trials)(weight))
    rounds = [[_own_seconds(trial.recomputer, weight) / pace() for trial in trials] for _ in range(_ROUNDS)]
    counts = np.array([trial.counts for trial in trials])
    paces = np.linalg.lstsq(counts, np.median(rounds, axis=0), rcond=None)[0]
    return Costs(*paces.tolist())


def _own_seconds(recomputer: Recomputer[Any], weight: torch.Tensor) -> float:
    """What the plan adds to a step, less the forward pass, which a profile has timed for itself."""
    watch, seconds = Stopwatch(weight.device), []
    for is_planned in (False, True):
        recomputer.active = True  # removing it turned it off
        with recomputer.install() if is_planned else nullcontext():
            watch.lap()
            output = recomputer.model.forward(weight.detach().requires_grad_())
            forward = watch.lap()
            output.backward(weight)
            seconds.append((forward, forward + watch.lap()))
    (forward, plain), (_, planned) = seconds
    return planned - plain - forward * isinstance(recomputer, ModuleRecomputer)
