"""Compiles the simulated GPU. The package's build runs this file alone, so it imports nothing of ours."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("src")
LIBRARIES = Path(__file__).with_name("lib")
DRIVER = "libcuda.so.1"
FAILURE = "failure.txt"

# Programs open or link these by name. A wheel holds no links, so each is an empty library that needs ours.
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-fvisibility=hidden", "-pthread", "-Wl,-Bsymbolic")


def build(folder: Path = LIBRARIES) -> str | None:
    """Compile the libraries into a folder. If that cannot be done, leave the reason there and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (DRIVER, *_OTHER_NAMES, FAILURE):
        (folder / name).unlink(missing_ok=True)
    failure = _compile(folder)
    if failure:
        (folder / FAILURE).write_text(failure, encoding="utf-8")
    return failure


def _compile(folder: Path) -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"It needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}."
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        return f"There is no C compiler named `{compiler[0]}`. Install one, and install memcallbacks again."
    inputs = {DRIVER: [*_FLAGS, *sorted(SOURCES.glob("*.c")), "-ldl"]}
    inputs |= {name: ["-Wl,--no-as-needed", folder / DRIVER] for name in _OTHER_NAMES}
    for name, arguments in inputs.items():
        command = [*compiler, "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, *arguments]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode:
            return f"`{compiler[0]}` could not compile it:\n{done.stderr[-2000:]}"
    return None


if __name__ == "__main__":
    sys.exit(build(*map(Path, sys.argv[1:])))
