import warnings

from memcallbacks import MemoryTracker
from memcallbacks.errors import MemcallbacksWarning
from tests.support import MIB


def track_with_messages(work, model=None, steps=1, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with MemoryTracker(model, **options) as tracker:
            for _ in range(steps):
                with tracker.step():
                    work()
    return tracker.results, [str(each.message) for each in caught if each.category is MemcallbacksWarning]


def track(work, model=None, steps=1, **options):
    """A fault of the tracker's is only a warning to users, so any warning fails here."""
    run, messages = track_with_messages(work, model, steps, **options)
    assert not messages
    return run


def mib(column):
    return [None if size is None else size / MIB for size in column.to_numpy(object, na_value=None)]
