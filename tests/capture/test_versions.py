"""Faults that only some versions of torch and Python have: see `make test-compat`."""

import re
import sys
import threading

from memcallbacks.capture.profiler import recordings
from tests.support import run_python

ENGINE = {"MEMCALLBACKS_ENGINE": "profiler"}
WARNING = "its tracer crashes" if recordings.TRACER_CRASHES else None


def test_tracing_prints_nothing_even_beside_a_thread_and_an_import():
    code = """
        import json, sys, threading, torch
        from memcallbacks import MemoryTracker

        model, done = torch.nn.Linear(8, 8), threading.Event()

        def chatter():
            while not done.wait(0.001):
                json.dumps([1])

        threading.Thread(target=chatter, daemon=True).start()
        with MemoryTracker(model, trace="all") as tracker:
            for name in ("wave", "mailbox", "imaplib", "plistlib"):
                with tracker.step():
                    __import__(name)
                    model(torch.ones(8)).backward(torch.ones(8))
        done.set()
        print(list(tracker.results.steps().traced).count(True), len(tracker.results.steps()))
        """
    result = run_python(code, env=ENGINE, warns=WARNING)
    assert result.stdout == "4 4\n"
    assert [line for line in result.stderr.splitlines() if "memcallbacks: " not in line] == []


def test_kineto_is_asked_for_no_kind_of_cudas():
    code = "import memcallbacks\nwith memcallbacks.MemoryTracker(): pass"
    log = run_python(code, env=ENGINE | {"KINETO_LOG_LEVEL": "0"}, warns=WARNING)
    kinds = re.findall(r"Enabled activities: (.*)", log.stdout + log.stderr)
    assert kinds
    assert not any("cuda" in each or "kernel" in each for each in kinds)


def test_the_tracer_stops_for_a_compiler_on_any_thread():
    """Autograd's thread compiles a backward pass. Before torch 2.14, each thread has a tracer of its own."""
    began, tracers = threading.Event(), []

    def compiler():
        began.wait()
        tracers.append(sys.getprofile())
        recording._compile_began()
        tracers.append(sys.getprofile())

    (thread := threading.Thread(target=compiler)).start()
    recording = recordings.DetailedRecording(shapes=False)
    began.set()
    thread.join()
    recording.close()
    assert [each is not None for each in tracers] == [recording.has_stacks, False]


def test_a_scan_leaves_alone_a_tensor_that_another_thread_is_destroying():
    code = """
    import os, sys, torch, torch.distributed as dist
    from memcallbacks.capture.tensors.scan import scan

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    kept = torch.ones(7)
    sys.setswitchinterval(100)  # gloo's thread drops its tensors, and then waits in their destructor
    for _ in range(10):
        dist.all_gather([torch.ones(1 << 22)], torch.ones(1 << 22), async_op=True)
        print(7 in [each.numel() for each in scan().tensors], flush=True)
    os._exit(0)  # gloo's threads can abort an orderly exit
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    assert run_python(code, env={"GLOO_SOCKET_IFNAME": loopback}).stdout.count("True") == 10
