"""A scan of the heap must not break a thread that runs meanwhile, nor keep anything alive."""

import gc
import sys
import threading
import weakref

import pytest

from memcallbacks.capture.tensors.scan import scan
from memcallbacks.watchers.heap.cycles import garbage
from memcallbacks.watchers.host.objects import ObjectCounts

# Each with a function that it calls while it holds the objects.
SCANS = {
    "tensors": (scan, "_subclass_ids"),
    "garbage": (garbage, "from_iterable"),
    "objects": (lambda: ObjectCounts().count(1, with_tensors=False), "_addresses"),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_keeps_nothing_alive(name):
    gc.disable()
    try:
        reference = weakref.ref(young := threading.Event())
        SCANS[name][0]()
        del young
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", SCANS)
def test_another_thread_can_finish_its_tuple_amid_a_scan(name):
    look, busy_in = SCANS[name]
    begun, scanning, made = threading.Event(), threading.Event(), []

    def items():
        yield []
        begun.set()
        scanning.wait()

    def switch_threads(frame, event, function):
        if (function.__name__ if event == "c_call" else frame.f_code.co_name) == busy_in:
            scanning.set()
            thread.join()

    thread = threading.Thread(target=lambda: made.append(tuple(items())), daemon=True)
    thread.start()
    begun.wait()
    sys.setprofile(switch_threads)
    try:
        look()
    finally:
        sys.setprofile(None)
    assert made == [([],)]
