"""`memcallbacks run`. Nothing here imports torch or pandas before the script starts."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from argparse import Namespace

from memcallbacks.errors import UsageError
from memcallbacks.launch.job import Job, python_command
from memcallbacks.options import Options

_MOST_DEVICES = 8  # of one machine. A larger job has more nodes
_SWITCHED_OFF = (
    "Values are garbage there, so checkpoints, torch.save, safetensors, hub uploads and experiment loggers "
    "are switched off. The script's other writes still happen."
)


def run(arguments: Namespace) -> int:
    if arguments.gpu == "list":
        return _list_cards()
    dirpath = Options(dirpath=arguments.dirpath).dirpath
    if dirpath and "://" not in str(dirpath):
        dirpath = os.path.abspath(dirpath)  # the script may change its folder
    scratch = os.path.join(tempfile.gettempdir(), f"memcallbacks-{uuid.uuid4().hex}")
    job = Job(os.getcwd(), scratch, arguments.steps, str(dirpath) if dirpath else None)
    command = python_command(arguments.script)
    if arguments.gpu is not None:
        return _simulate(job, command, arguments.gpu)
    if os.name != "posix":
        return _wait_for(command, job.environment(os.environ))
    # This process becomes the script's, so its signals and its status need no go-between.
    os.execve(command[0], command, job.environment(os.environ))


def _list_cards() -> int:
    from memcallbacks.simulation.cards import CARDS

    for name, card in CARDS.items():
        print(f"{name:<10} {card.capacity_gib:6.1f} GiB  {card.product}")
    return 0


def _simulate(job: Job, command: list[str], gpu: str) -> int:
    from memcallbacks import simulation

    parts = re.fullmatch(r"(.*?)(?:(?<!rt)x(\d{1,6}))?", gpu.lower(), re.ASCII | re.DOTALL)
    assert parts
    card, count = parts[1], int(parts[2] or 1)
    variables = simulation.environment(card, min(count, _MOST_DEVICES))
    if count > 1 and variables.get("WORLD_SIZE") != "1":
        variables |= simulation.torchrun_variables(count, min(count, _MOST_DEVICES))
    print(f"memcallbacks: simulating {gpu}. {_SWITCHED_OFF}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="memcallbacks-") as scratch:
        job = job._replace(scratch=scratch, is_simulated=True)
        status = _wait_for(command, job.environment(variables))
        places, refusals = job.posted("runs"), job.posted("refusals")
    if refusals:
        print(f"It does not fit in its budget on {gpu}. {refusals[0]}")
        return 1
    return _answer(places, status)


def _wait_for(command: list[str], variables: dict[str, str]) -> int:
    with subprocess.Popen(command, env=variables) as script:
        # A terminal sends Ctrl-C to the script as well.
        handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: script.terminate()}
        earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            return script.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)


def _answer(places: list[str], status: int) -> int:
    from memcallbacks.run import load, overview_of
    from memcallbacks.simulation.verdict import verdict

    overview = overview_of(load(places[-1])) if places else None
    if status and not (overview and overview.oom):
        if status == -signal.SIGKILL:
            raise UsageError(
                "There is no answer: the script was killed, perhaps as this machine's memory ran out."
            )
        how = f"the status {status}" if status > 0 else f"signal {-status}"
        doubts = " ".join(overview.doubts.values()) if overview else ""
        raise UsageError(
            f"There is no answer, as the script ended with {how}, and not for lack of memory. If it runs "
            f"on a real card, it may need real values or a file that it saved. {doubts}".rstrip()
        )
    if not overview:
        raise UsageError("There is no answer, as the script made no tensor.")
    answer = verdict(overview)
    print(answer.text)
    return 0 if answer.fits else 1
