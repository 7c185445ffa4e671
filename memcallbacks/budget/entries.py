"""The plans that a budget has made, each with the batches that it suits, and how they are stored."""

from typing import Any

import msgspec
from msgspec.structs import replace

from memcallbacks.budget.agreement import cost_of
from memcallbacks.budget.sizes import Size, growth
from memcallbacks.errors import warn
from memcallbacks.planning.plan import Plan

_VERSION = 1


class Entry(msgspec.Struct):
    """A plan, or None if the step fits as it is. These fields are a stored format."""

    conditions: str  # all besides the batch that the step's memory depends on
    sizes: list[tuple[Size, float]]  # each with the factor by which its step's memory may still grow
    plan: Any
    most_reserved_bytes: int | None = None  # above this, the allocator's cache is emptied before a step
    cache_off: bool = False  # whether, even with no plan, a Hugging Face model must do without its cache

    def cost(self) -> float:
        return cost_of(self.plan)

    def suits(self, size: Size) -> bool:
        return any(growth(size, planned) <= room for planned, room in self.sizes)


class Entries:
    """All plans so far. Only those made under the present `conditions` count."""

    def __init__(self) -> None:
        self.all: list[Entry] = []
        self.conditions = ""

    def current(self) -> list[Entry]:
        return [entry for entry in self.all if entry.conditions == self.conditions]

    def highest_plan(self) -> Plan | None:
        plans = [entry.plan for entry in self.current() if entry.plan]
        return max(plans, key=lambda plan: plan.baseline_peak_bytes, default=None)

    def state(self) -> dict[str, Any]:
        """In types that both JSON and `torch.load` take."""
        plain = [replace(entry, plan=entry.plan and entry.plan.__getstate__()) for entry in self.all]
        entries = msgspec.json.encode(plain).decode()
        return {"version": _VERSION, "conditions": self.conditions, "entries": entries}

    def load(self, state: dict[str, Any]) -> None:
        try:
            if state["version"] != _VERSION:
                raise ValueError("they are from a later memcallbacks")
            entries = msgspec.json.decode(state["entries"], type=list[Entry])
            for entry in filter(lambda entry: entry.plan, entries):
                stored, entry.plan = entry.plan, Plan.__new__(Plan)
                entry.plan.__setstate__(stored)
            self.all, self.conditions = entries, state["conditions"]
        except (KeyError, TypeError, ValueError, AttributeError, msgspec.DecodeError) as error:
            warn(f"MemoryBudget cannot read its stored plans ({error!r}), so it will plan again.")
