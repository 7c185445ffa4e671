"""Plans activation checkpointing: profiles a live model, calls the solvers, and returns a plan."""

from memcallbacks.planner.plan import Plan, load_plan
from memcallbacks.planner.planning import plan_checkpoints

__all__ = ["Plan", "load_plan", "plan_checkpoints"]
