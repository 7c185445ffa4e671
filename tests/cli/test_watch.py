"""`memcallbacks watch`, as a process beside a job, and the screens that it draws."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from rich.cells import cell_len

import memcallbacks
from memcallbacks.cli import main
from memcallbacks.reports.follower import Lookout
from memcallbacks.reports.live import screen
from tests.reports.runs import ODD_NAMES, write_run
from tests.store import rows
from tests.support import MIB, ROOT

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from memcallbacks.cli import main; sys.exit(main())"
# Two fits, which wait for a line of input before each of their parts.
LEAKING_JOB = """
import torch, memcallbacks

tracker, kept = memcallbacks.MemoryTracker(), []
for fit in range(2):
    with tracker:
        for step in range(60):
            if step == 50:
                input()
            with tracker.step():
                kept.append(torch.ones(2**18))
    input()
"""
STORING_JOB = """
import sys
from tests.store.rows import write_run

held = write_run(sys.argv[1], close=False)
input()
held[1].close("finished")
"""
LONG_NAME = "base_model.model.model.layers.31.self_attn.q_proj.lora_A.default" * 2
OOM = {"kind": "oom", "device": "cuda:0", "step": 12, "next_step": 13, "module": "".join(ODD_NAMES)}
LEAKS = [{"kind": "holder", "holder": name, "verdict": "leak"} for name in (LONG_NAME, *ODD_NAMES)]


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(code, *arguments, env=None, **streams):
            streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
            env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
            # A job in the background of a shell inherits that Ctrl-C is ignored.
            code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{code}"
            command = [sys.executable, "-c", code, *arguments]
            process = stack.enter_context(subprocess.Popen(command, text=True, env=env, **streams))
            stack.callback(process.kill)
            return process

        yield started


@pytest.fixture
def watch(start):
    return lambda place, **options: start(WITHOUT_TORCH, "watch", place, "--interval", "0.05", **options)


def read_until(process, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], f"it ended without {text!r}: {lines} {process.stderr.read()}"
    return "".join(lines)


def go_on(job):
    print(file=job.stdin, flush=True)


def test_it_waits_for_a_job_and_follows_both_of_its_fits(start, watch):
    watcher = watch("memory_logs")
    log = read_until(watcher, "Waiting for a run in")
    Path("train.py").write_text(LEAKING_JOB)
    job = start("import runpy; runpy.run_path('train.py', run_name='__main__')")
    for text in ("`kept`", "No fit is running", "running, step 109", "No fit is running"):
        log += read_until(watcher, text)
        go_on(job)
    log += watcher.stdout.read()
    assert (watcher.wait(), watcher.stderr.read(), job.wait()) == (0, "", 0)
    assert re.findall("^Peak: .*", log, re.M)[-1] == str(memcallbacks.load("memory_logs").peak())
    assert "finished, step 119, level 120.0 MiB, peak 120.0 MiB" in log
    assert (log.count("`kept` (a global"), log.count("The job has finished."), log.count("\x1b")) == (1, 1, 0)


def test_it_ends_when_the_job_is_killed(start, watch):
    job, watcher = start(STORING_JOB, "run"), watch("run")
    read_until(watcher, "running, step 4")
    job.kill()
    log = watcher.stdout.read()
    assert (
        "Error: The run ended abruptly" in log and "The job has ended. Killed before the end: rank 0." in log
    )
    assert watcher.wait() == 0


def test_it_goes_on_to_a_run_that_began_meanwhile(start, watch):
    job, watcher = start(STORING_JOB, "logs/version_0"), watch("logs")
    read_until(watcher, "running, step 4")
    write_run("logs/version_1")
    go_on(job)
    assert re.search(r"finished, step 4.*Watching \S+version_1\n.*step 11", watcher.stdout.read(), re.S)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("encoding", "bar"), [("utf-8", "▁"), ("ascii", "_")])
def test_a_terminal_keeps_the_last_view_after_ctrl_c(watch, encoding, bar):
    _, writer = rows.write_run("[bold]é", close=False)
    ours, theirs = os.openpty()
    env = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24", "PYTHONIOENCODING": encoding}
    watcher, shown = watch("[bold]é", stdout=theirs, env=env), b""
    os.close(theirs)
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # Linux ends it with an error
        while shown.count(b"Status") < 2:
            shown += terminal.read(4096)
        watcher.send_signal(signal.SIGINT)
        while part := terminal.read(4096):
            shown += part
    writer.close("finished")
    assert (watcher.wait(), watcher.stderr.read()) == (130, "")
    last_view = re.sub(r"\x1b\[[\d;]*m", "", shown.decode(encoding).rpartition("\x1b[2K")[2])
    assert last_view.startswith("[bold]") and last_view.count("Status") == 1 and bar * 60 in last_view


def drawn(width, height):
    with closing(Lookout("run").next_run()) as job:
        job.refresh()
        return lambda *size: [line.plain for line in screen(job, *(size or (width, height)))]


@pytest.mark.parametrize("ranks", [1, 8, 70])
def test_a_screen_fits_its_window_and_names_stay_text(ranks):
    options = {"devices": ["cpu", "cuda:0"], "module": LONG_NAME, "notes": [OOM, *LEAKS], "status": "failed"}
    write_run(ranks=ranks, traced=(5,), **options)
    draw = drawn(80, 23)
    for width, height in [(80, 23), (200, 60), (100, 15), (40, 10), (30, 3)]:
        lines = draw(width, height)
        assert len(lines) <= height and max(map(cell_len, lines)) <= width
        assert all(line.isprintable() for line in lines)
    text = "\n".join(draw())
    assert re.search(
        rf"^ +{ranks - 1} +cuda:0 +failed +11 +{ranks + 10}.0 MiB +{ranks + 36}.0 MiB", text, re.M
    )
    assert all(part in text for part in ("Peak: ", "step 0", "Out of memory on cuda:0", "[bold]x[/]"))
    assert re.search(r"and \d+ more findings", text)
    hidden = re.search(r"^(\d+) more \(", text, re.M)
    assert len(re.findall(r"^ +\d+ +c", text, re.M)) + int(hidden[1] if hidden else 0) == 2 * ranks


def test_one_step_in_thousands_stands_out_of_the_chart():
    write_run(steps=6000, traced=(), scales={3050: 2})
    top = next(line for line in drawn(80, 23)() if line.startswith("Peak  "))
    assert top == "Peak       36.0 MiB " + " " * 30 + "█" + " " * 29


def test_a_killed_rank_is_shown_among_many():
    write_run(ranks=20, traced=())
    Path("run/rank3/notes.jsonl").write_text('{"kind": "opened"}\n')
    assert re.search(r"^ +3 +cpu +killed", "\n".join(drawn(80, 23)()), re.M)


def test_once_shows_a_running_job_and_tells_the_error_in_full(capsys):
    write_run(notes=[OOM], status="running", leak=MIB, steps=13)
    assert main(["watch", "run", "--once"]) == 0
    log = capsys.readouterr().out
    assert (log.count("Out of memory on"), log.count("What to try:"), log.count("\x1b")) == (1, 1, 0)
    assert "Still running: rank 0." in log


@pytest.mark.parametrize(
    ("line", "error"),
    [("nowhere --once", "nowhere holds no run yet"), ("trace.json", "trace.json is a file")],
)
def test_bad_input(capsys, line, error):
    Path("trace.json").write_text("{}")
    assert main(["watch", *line.split()]) == 2
    assert error in capsys.readouterr().err
