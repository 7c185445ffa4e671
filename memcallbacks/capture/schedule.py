"""Which steps are planned for an operator trace before they begin."""

from collections.abc import Collection

# A traced step costs up to 20 plain ones, so at most about one step in a hundred may be traced.
_FREE_TRACES, _STEPS_PER_TRACE = 24, 200
_FIRST_TRAINING_STEPS = 3
_FIRST_PAIR, _THEN_EVERY = 50, 2000  # two steps in a row show what one leaves to the next


class Schedule:
    """Plans steps for a trace. Unless asked, it goes by step numbers, so that all ranks pause together.

    An engine that can trace a step after it has ended needs no `spot_checks`.
    """

    def __init__(self, trace: str | Collection[int], *, spot_checks: bool) -> None:
        self._trace, self._spot_checks = trace, spot_checks
        self._training_steps = 0
        self._epoch_traces = 0
        self._requested = 0
        self._granted = 0

    def wants(self, step: int, stage: str, opens_epoch: bool) -> bool:
        if not isinstance(self._trace, str):
            return step in self._trace
        if self._trace != "auto":
            return self._trace == "all"
        if stage == "train" and self._training_steps < _FIRST_TRAINING_STEPS:
            return True
        if opens_epoch and self._epoch_traces < _FREE_TRACES + step // _STEPS_PER_TRACE:
            self._epoch_traces += 1
            return True
        pair = step - step % 2
        is_spot = pair == _FIRST_PAIR or (pair > 0 and pair % _THEN_EVERY == 0)
        return (is_spot and self._spot_checks) or self._requested > 0

    def step_done(self, stage: str) -> None:
        self._training_steps += stage == "train"
        self._requested = max(self._requested - 1, 0)

    def request(self, count: int, step: int) -> bool:
        """Ask for the next `count` steps to be traced, for cause. Returns whether the budget allows it."""
        if self._trace != "auto" or self._granted + count > _FREE_TRACES // 2 + step // _STEPS_PER_TRACE:
            return False
        self._granted += count
        self._requested = max(self._requested, count)
        return True
