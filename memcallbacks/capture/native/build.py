"""Compiles the recorder. The package's build runs this file alone, so it imports nothing of ours."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HOME = Path(__file__).parent
SOURCES = HOME / "src"
LIBRARY = f"_recorder{sysconfig.get_config_var('EXT_SUFFIX')}"
FAILURE = "failure.txt"

# Torch's exceptions pass through our hooks.
_FLAGS = (
    "-std=gnu11",
    "-D_GNU_SOURCE=1",
    "-DNDEBUG",
    "-O2",
    "-fexceptions",
    "-fvisibility=hidden",
    "-pthread",
)


def build(folder: Path = HOME) -> str | None:
    """Compile the library into a folder. If that cannot be done, leave the reason there and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (LIBRARY, FAILURE):
        (folder / name).unlink(missing_ok=True)
    failure = _compile(folder / LIBRARY)
    if failure:
        (folder / FAILURE).write_text(failure, encoding="utf-8")
    return failure


def _compile(library: Path) -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"It needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}."
    compiler, headers = shlex.split(os.environ.get("CC") or "cc"), sysconfig.get_path("include")
    if not shutil.which(compiler[0]):
        return f"There is no C compiler named `{compiler[0]}`. Install one, and install memcallbacks again."
    if not Path(headers, "Python.h").exists():
        return f"Python's headers are not in {headers}. Install them, and install memcallbacks again."
    inputs = ["-isystem", headers, *sorted(SOURCES.glob("*.c")), "-ldl"]
    command = [*compiler, "-shared", "-fPIC", *_FLAGS, "-o", library, *inputs]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    return f"`{compiler[0]}` could not compile it:\n{done.stderr[-2000:]}" if done.returncode else None


if __name__ == "__main__":
    sys.exit(build(*map(Path, sys.argv[1:])))
