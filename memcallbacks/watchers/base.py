"""The parts that follow a fit without being needed to measure it."""

from collections.abc import Callable
from dataclasses import dataclass

from memcallbacks.capture.schedule import Schedule
from memcallbacks.capture.tensors.models import Subjects
from memcallbacks.events.decoder import Decoded
from memcallbacks.options import Options
from memcallbacks.store.directory import Location
from memcallbacks.store.schema import EpochRow, StepRow
from memcallbacks.store.writer import Writer


@dataclass(frozen=True)
class Fit:
    """What one fit works with. `say(topic, message)` warns once per topic, and stores the message."""

    number: int
    rank: int
    options: Options
    subjects: Subjects
    schedule: Schedule
    location: Location
    writer: Writer
    say: Callable[[str, str], None]


class Watcher:
    """A watcher that raises is dropped with one warning. Rows are those of `steps()` and `epochs()`.

    Step and epoch hooks run between two recordings, so they must not make or free any tensor.
    """

    used_memory = False  # a hook sets it after large work, which is then kept out of the user's host peaks

    def step_began(self, step: StepRow) -> None:
        """`step` has the step's number, stage, epoch and so on, and no figures yet."""

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        """`rows` is empty if it turned out not to be a step."""

    def epoch_began(self) -> None:
        """Only loops that mark their epochs call this."""

    def epoch_ended(self, rows: list[EpochRow]) -> None:
        pass

    def region_began(self, name: str) -> None:
        pass

    def region_ended(self, name: str) -> None:
        pass

    def failed(self, error: BaseException, step: StepRow | None) -> None:
        """The user's exception is passing; `step`, if it came from one, has just ended and been stored."""

    def close(self) -> None:
        """Remove whatever was installed. The writer is still open."""
