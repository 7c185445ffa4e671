import warnings

from memcallbacks import MemoryTracker
from memcallbacks.errors import MemcallbacksWarning
from tests.support import MIB


def track_with_messages(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = track(*arguments, **options)
    return run, [str(each.message) for each in caught if each.category is MemcallbacksWarning]


def track(work, model=None, steps=1, **options):
    with MemoryTracker(model, **options) as tracker:
        for _ in range(steps):
            with tracker.step():
                work()
    return tracker.results


def mib(column):
    return [None if size is None else size / MIB for size in column.to_numpy(object, na_value=None)]
