"""What a change to training is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from memcallbacks.savings.step import Life, Step

NO_COST = "It costs nothing."


@dataclass(frozen=True)
class Change:
    """One thing to change. `edit` gives what it would do to the blocks of any step of the fit.

    A change that ends a waste has the `evidence` for it, and is a finding too.
    """

    name: str
    edit: Callable[[Step], Iterable[Life]]
    changes_results: bool
    cost: str
    how: str
    evidence: str | None = None
    source: str | None = None


def for_framework(step: Step, plain: str, **others: str) -> str:
    return others.get(step.setup.framework or "", plain)


def model_name(step: Step) -> str:
    """What the user's code is likely to call the model."""
    return for_framework(step, "model", fastai="learn.model")
