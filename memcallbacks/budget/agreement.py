"""One plan for all ranks, whose batches may differ."""

import math

from memcallbacks.budget.peers import Peers
from memcallbacks.errors import BudgetError
from memcallbacks.planning.choice import Search
from memcallbacks.planning.plan import Plan
from memcallbacks.units import KIB


def agree(peers: Peers, search: Search, limit: int, spare_bytes: int) -> tuple[Plan | None, int]:
    """The quickest plan that keeps every rank within its limit, or else the nearest; and this rank's peak.

    It leaves `spare_bytes` unused where it can. The plan is None if it recomputes nothing.
    """
    offers: list[Plan | None] = []
    least, best = math.inf, 0
    for wanted in (limit, None):  # if no rank's plan suits the others, its lowest may
        offers += peers.gather(_offer(search, wanted, spare_bytes))
        peaks = [_peak(search, plan) for plan in offers]
        excesses = map(max, zip(*peers.gather([max(peak - limit, 0) for peak in peaks]), strict=True))
        excess, _, place = min(zip(excesses, map(cost_of, offers), range(len(offers)), strict=True))
        # Of two with about the same peak, the first keeps its passes lower.
        if not excess or excess < least - KIB:
            least, best = excess, place
        if not excess:
            break
    return offers[best], peaks[best]


def cost_of(plan: Plan | None) -> float:
    return plan.predicted_extra_time_fraction if plan else 0


def _offer(search: Search, limit: int | None, spare_bytes: int) -> Plan | None:
    try:
        plan = search.plan(limit, spare_bytes)
    except BudgetError:
        plan = search.nearest(limit or 0)
    return plan if plan.recomputed else None


def _peak(search: Search, plan: Plan | None) -> int:
    """A plan with a span that this rank's step lacks is not counted on to save anything."""
    return (plan and search.peak_of(plan._spans)) or search.baseline_bytes
