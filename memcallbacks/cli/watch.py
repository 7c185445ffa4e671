"""`memcallbacks watch`: looks at a job again and again, until it has ended."""

import sys
import time
from contextlib import closing

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from memcallbacks.errors import UsageError
from memcallbacks.reports.follower import Follower, Lookout
from memcallbacks.reports.live import Log, last_screen, safe, screen

_LOG_WIDTH = 100


def watch(place: str, interval: float, *, once: bool) -> None:
    lookout = Lookout(place)
    job = lookout.next_run()
    if job is None:
        if once:
            raise UsageError(f"{lookout.path} holds no run yet. Leave out --once to wait for one.")
        print(safe(f"Waiting for a run in {lookout.path}"), flush=True)
    while job is None:
        time.sleep(interval)
        job = lookout.next_run()
    console = Console(highlight=False)
    is_live = sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal
    while job:
        with closing(job), closing(_Screen(job, console) if is_live else _Lines(job)) as display:
            job = _follow(job, display, lookout, None if once else interval)


def _follow(
    job: Follower, display: "_Screen | _Lines", lookout: Lookout, interval: float | None
) -> Follower | None:
    """Show a run until its job ends or a later run begins, and return that one."""
    while True:
        job.refresh()
        display.update()
        if interval is None:
            return None
        if job.status and not job.is_running and ((later := lookout.next_run()) or job.has_ended):
            return later
        time.sleep(interval)


class _Screen:
    """A view that is drawn over itself, and stays when it is closed."""

    def __init__(self, job: Follower, console: Console) -> None:
        self._job, self._console = job, console
        # The stand-in that rich would put in place of stdout does not tell its encoding.
        self._live = Live(
            Text(safe(f"Reading {job.path}")),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._live.start(refresh=True)
        console.show_cursor()  # a signal would leave it hidden

    def update(self) -> None:
        width, height = self._console.size
        lines = screen(self._job, width, height - 1)  # the cursor needs a line as the view is cleared
        for line in lines:
            line.truncate(width, overflow="crop")
        self._live.update(Group(*lines), refresh=True)

    def close(self) -> None:
        self._live.stop()
        if self._job.status:
            self._console.print(Group(*last_screen(self._job, *self._console.size)))


class _Lines:
    """Plain lines that are only ever added to."""

    def __init__(self, job: Follower) -> None:
        self._log = Log(job)

    def update(self) -> None:
        for line in self._log.news():
            print(line, flush=True)

    def close(self) -> None:
        if lines := self._log.ending(_LOG_WIDTH):
            print("", *lines, sep="\n", flush=True)
