"""Makes a budget's plan for one batch, and tells the user about it."""

import math
from typing import Any, NamedTuple

import torch

from memcallbacks import progress
from memcallbacks.budget.agreement import agree
from memcallbacks.budget.entries import Entries, Entry
from memcallbacks.budget.limits import Allowance, Limit
from memcallbacks.budget.peers import Peers
from memcallbacks.budget.refusal import account
from memcallbacks.budget.sizes import Size, text_of
from memcallbacks.budget.training import Training
from memcallbacks.capture.tensors.nests import tensors_in
from memcallbacks.capture.tensors.storages import shapes_of
from memcallbacks.errors import BudgetError, warn
from memcallbacks.planning.choice import Profile, Search
from memcallbacks.planning.plan import Plan
from memcallbacks.planning.probe.passes import Probe, Skipped
from memcallbacks.planning.recompute.caches import cache_parameters
from memcallbacks.units import KIB, format_bytes

_SCALAR_BYTES = 4 * KIB  # for those that a trainer keeps, such as the logged values
_USABLE_ROOM = 0.9  # of the room that a step leaves, a larger batch may take this much with no new plan


class _Need(NamedTuple):
    """One rank's step under the plan of all."""

    peak: int
    allowed: Allowance
    baseline: int
    size: Size

    def excess(self) -> int:
        return self.peak - self.allowed.limit


class Planner:
    """Plans within one fit. Until that `has_begun` it raises what goes wrong, and from then on it warns."""

    def __init__(self, peers: Peers, limit: Limit, entries: Entries, level: str, *, verbose: bool) -> None:
        self.has_begun = False
        self._peers, self._limit, self._entries, self._level = peers, limit, entries, level
        self._verbose = verbose and not peers.rank
        self._told: set[str] = set()

    def entry_for(self, training: Training, batch: Any, size: Size) -> Entry:
        """Raises `Skipped` if the step leaves this batch out."""
        try:
            with progress.shown(self._verbose):
                return self._plan(training.probe(self._level), batch, size)
        except Exception as error:
            if not self.has_begun or isinstance(error, Skipped):
                raise
            self._warn(
                "failure", f"could not plan for {text_of(size)} ({error!r}), which may exceed the budget"
            )
        return Entry(self._entries.conditions, self._peers.gather((size, 1.0)), self._entries.highest_plan())

    def _plan(self, probe: Probe, batch: Any, size: Size) -> Entry:
        search = self._search(probe, batch)
        step, base = search.profile.step, search.profile.step.base_bytes
        own = self._limit.allowance(probe.device, base)
        # A loop may hold the last batch or the next one too, as fastai's does in every other step.
        spare = _SCALAR_BYTES + sum(size for size, _ in shapes_of(t for _, t in tensors_in(batch, "")))
        plan, peak = agree(self._peers, search, own.aim, spare)
        self._judge(search, batch, plan, _Need(peak, own, search.baseline_bytes, size))
        cached = None if plan else _with_cache(probe.model, peak, base)
        cache_off = cached is not None and any(self._peers.gather(cached > own.aim))
        highest = peak if cached is None or cache_off else cached
        growth = max(_USABLE_ROOM * (own.aim - base) / max(highest - base, 1), 1.0)
        # The blocks that an optimizer leaves in the cache are of little use to the next forward pass.
        left = int(step.levels(step.update_start, len(step.size)).max())
        lacks_slack = own.room is not None and (own.aim < min(peak, own.limit) or peak + left > own.room)
        sizes = self._peers.gather((size, growth))
        return Entry(self._entries.conditions, sizes, plan, 0 if lacks_slack else own.room, cache_off)

    def _judge(self, search: Search, batch: Any, plan: Plan | None, own: _Need) -> None:
        """Report the plan, or that the rank that is worst off exceeds its limit."""
        peak, allowed, baseline, size = max(self._peers.gather(own), key=_Need.excess)
        lowest = f"The lowest peak that can be met is {format_bytes(peak)} ({peak} bytes)"
        if peak <= allowed.limit:
            self._report(plan, peak, allowed, size)
        elif self.has_begun:
            self._warn("excess", f"cannot keep {text_of(size)} within {allowed.text}. {lowest}")
        else:
            gain = f", down from {format_bytes(baseline)}" if baseline > peak else ""
            finer = '\nlevel="op" may go lower.' if gain and self._level == "module" else ""
            reasons = account(search.profile.probe, batch, plan) + finer
            raise BudgetError(f"No plan meets the budget of {allowed.text}. {lowest}{gain}.{reasons}", peak)

    def _search(self, probe: Probe, batch: Any) -> Search:
        def search() -> Search | None:
            try:
                return Search(Profile(probe, *probe.profile(batch), estimated=False))
            except torch.OutOfMemoryError:
                return None

        found = self._peers.together(search)
        fits = self._peers.gather(found is not None)
        if found and all(fits):
            return found
        reasons = "" if any(fits) or self.has_begun else account(probe, batch, None, overfills=True)
        raise BudgetError(
            f"No plan meets the budget: the step overfills its device even with no activations kept.{reasons}"
        )

    def _report(self, plan: Plan | None, peak: int, allowed: Allowance, size: Size) -> None:
        use = f"{format_bytes(peak)} of {allowed.text}"
        if not size:
            self._warn("blind", "finds no tensors in the batch, so it will not notice a larger one")
        if not plan:
            self.tell("start", f"the step fits as it is, in {use}. Nothing is recomputed.")
        elif "plan" not in self._told:
            slack = ", which aims lower to leave the allocator slack" if allowed.aim < allowed.limit else ""
            self.tell("plan", f"{text_of(size)} takes {use} with this plan{slack}.\n{plan}")
        else:
            time = "" if plan._simulated else f", for {plan.predicted_extra_time_fraction:.0%} more time"
            self.tell(str(size), f"{text_of(size)} takes {use} with a new plan{time}.")
        self._told.add("start")

    def tell(self, topic: str, message: str) -> None:
        if self._verbose and topic not in self._told:
            print(f"MemoryBudget: {message}")
        self._told.add(topic)

    def _warn(self, topic: str, message: str) -> None:
        if not self._peers.rank and topic not in self._told:
            warn(f"MemoryBudget {message}. Training goes on.")
        self._told.add(topic)


def _with_cache(model: torch.nn.Module, peak: int, base: int) -> float | None:
    """The most that a step takes with the cache that the probe turned off. None if the model keeps none.

    Attention that is trained saves its keys and values, so their cache at most doubles what a step adds.
    """
    configs = (module.config for module in model.modules() if cache_parameters(module))
    if not any(getattr(config, "use_cache", False) for config in configs):
        return None
    layers = (module for module in model.modules() if vars(module).get("is_causal"))
    is_trained = all(any(each.requires_grad for each in layer.parameters()) for layer in layers)
    return 2 * peak - base if is_trained else math.inf
