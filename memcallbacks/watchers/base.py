"""The parts that follow a fit without being needed to measure it."""

from dataclasses import dataclass

from memcallbacks.capture.sampler import RecordedStep
from memcallbacks.capture.schedule import Schedule
from memcallbacks.capture.tensors.models import TrackedModels
from memcallbacks.errors import WarnOnce
from memcallbacks.events.decoder import Decoded
from memcallbacks.events.model import TensorInfo, Trace
from memcallbacks.options import EngineName, Options
from memcallbacks.store.directory import RunDirectory
from memcallbacks.store.schema import EpochRow, StepRow
from memcallbacks.store.writer import Writer


@dataclass(frozen=True)
class Fit:
    """What one fit works with. `warn_once(topic, message)` also stores the message."""

    number: int
    rank: int
    options: Options
    engine: EngineName
    tracked: TrackedModels
    schedule: Schedule
    directory: RunDirectory
    writer: Writer
    warn_once: WarnOnce


class Watcher:
    """Follows a fit through these hooks. One that raises is dropped with a warning.

    Step and epoch hooks run between two recordings, so they must not make or free any tensor.
    """

    used_memory = False  # a hook sets it after large work, which is then kept out of the user's host peaks

    def trace_planned(self, named: list[TensorInfo]) -> None:
        """The step that is beginning is sure to be traced. `named` is from the last trace."""

    def step_began(self, step: StepRow) -> None:
        """A step began. Its row has its number, stage, epoch and so on, and no figures yet."""

    def step_ended(self, rows: list[StepRow], decoded: Decoded | None) -> None:
        """A step ended and was stored. `rows` is empty if it turned out not to be a step."""

    def trace_wanted(self, recorded: RecordedStep, rows: list[StepRow], named: list[TensorInfo]) -> None:
        """A step has just ended, and gets a trace now or perhaps later."""

    def trace_read(self, recorded: RecordedStep, trace: Trace) -> None:
        """That step's trace is about to be decoded, and may be added to."""

    def trace_decoded(self, recorded: RecordedStep, rows: list[StepRow], decoded: Decoded) -> None:
        """Its tables are about to be stored, and may be added to."""

    def epoch_began(self) -> None:
        """An epoch began, in a loop that marks its epochs."""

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
