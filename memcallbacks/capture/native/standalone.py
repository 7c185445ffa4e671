"""The recorder's side of `engines.standalone_recording`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from memcallbacks.capture.native import _recorder
from memcallbacks.capture.native.loading import memory_limit
from memcallbacks.capture.native.records import NativeRecording, Stretch
from memcallbacks.capture.native.stacks import Stacks
from memcallbacks.capture.tensors.models import TrackedModels
from memcallbacks.errors import UsageError
from memcallbacks.events.model import Trace
from memcallbacks.options import MEMORY_VARIABLE


@contextmanager
def standalone_recording() -> Iterator[Trace]:
    trace = Trace()
    with closing(_recorder.Reader(memory_limit(), True)) as reader:
        reader.set_wants(True, False)
        start = Stretch(reader, reader.begin_step(0, False))
        # The planner's own frames would fill the table of stacks, which a running tracker shares.
        skipped = _recorder.skip_stacks(True)
        try:
            yield trace
        finally:
            _recorder.skip_stacks(skipped)
        nameless = Stacks(TrackedModels([], [], searches=0))
        recording = NativeRecording(start, reader.end_step(), nameless, own_threads_only=True)
        if not recording.is_whole:
            raise UsageError(
                f"These steps make more events than the recorder has memory for. Set {MEMORY_VARIABLE} to "
                "more, such as 1GiB."
            )
        vars(trace).update(vars(recording.read()))
