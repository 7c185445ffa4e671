"""What a recomputer's own work costs, besides the work that it redoes."""

from typing import NamedTuple


class Costs(NamedTuple):
    """Seconds for each of these, forward and backward together. A level ignores those that it lacks."""

    span: float = 0
    call: float = 0  # a module call or an operator that is recorded
    module: float = 0  # a module in or below a recorded call, whose state is noted and put back
    passed: float = 0  # an operator that the dispatch mode sees, in a span or not
    redone: float = 0  # an operator that is run again
    saved: float = 0  # a tensor that goes through the saved-tensor hooks
    rebuilt: float = 0  # one of those that is dropped, rebuilt and checked
