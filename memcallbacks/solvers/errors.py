"""The errors of planning and of running with a plan."""

from memcallbacks.errors import MemcallbacksError, UsageError


class PlanError(UsageError):
    """A plan cannot be made for this model, or does not fit it."""


class BudgetError(PlanError):
    """Nothing meets the budget. `lowest_peak_bytes` is the lowest budget that can be met."""

    def __init__(self, message: str, lowest_peak_bytes: int = 0) -> None:
        super().__init__(message)
        self.lowest_peak_bytes = lowest_peak_bytes


class RecomputeError(MemcallbacksError, RuntimeError):
    """Recomputing would give other values than the forward pass did, so the step is stopped."""
