"""The memory limits of Linux's control groups, which containers, SLURM and systemd set."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS = Path("/proc/self")


class Limit(NamedTuple):
    """A group's limit, and what all its processes use of it that the kernel cannot take back."""

    limit_bytes: int
    used_bytes: int | None


class _Version(NamedTuple):
    """What one version of cgroups calls its figures."""

    limits: tuple[str, ...]
    used: str
    reclaimable: tuple[str, ...]  # not `file` or `cache`: those include shared memory, as of loaders' batches


# By the type of the file system. Only the first version tells of limits above the groups that we can see.
_VERSIONS = {
    "cgroup": _Version(
        ("memory.limit_in_bytes", "hierarchical_memory_limit"),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Version(
        ("memory.max",), "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
}


def memory_limits() -> Iterator[Limit]:
    """The limits of this process's group and of those above it. SLURM sets a job's a few levels up."""
    for folder, version in _groups():
        figures = _figures(folder, version)
        if limits := [figures[name] for name in version.limits if name in figures]:
            used, cache = figures.get(version.used), sum(figures.get(name, 0) for name in version.reclaimable)
            yield Limit(min(limits), None if used is None else max(used - cache, 0))


def _groups() -> Iterator[tuple[Path, _Version]]:
    """The folders of the groups that hold this process, as far up as they are mounted."""
    paths = {}
    for line in _lines(_PROCESS / "cgroup"):
        if match := re.fullmatch(r"\d+:(|(?:[^:]*,)?memory(?:,[^:]*)?):(.*)", line):
            paths["cgroup" if match[1] else "cgroup2"] = PurePosixPath(match[2])
    for line in _lines(_PROCESS / "mountinfo"):
        match = re.fullmatch(r"(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2|cgroup(?= .*\bmemory\b)) .*", line)
        if match and (path := paths.get(match[3])):
            # A container without a cgroup namespace sees the group's whole path, but mounts only its end.
            top, mounted_at = _unescaped(match[1]), _unescaped(match[2])
            if path.is_relative_to(top) and ".." not in (below := path.relative_to(top)).parts:
                yield from ((Path(mounted_at, each), _VERSIONS[match[3]]) for each in (below, *below.parents))


def _figures(folder: Path, version: _Version) -> dict[str, int]:
    """A group's statistics and its files of one number, by name. A limit that reads "max" is left out."""
    pairs = [line.partition(" ")[::2] for line in _lines(folder / "memory.stat")]
    pairs += [(name, line) for name in (*version.limits, version.used) for line in _lines(folder / name)]
    return {name: int(text) for name, text in pairs if text.isdecimal()}


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


def _unescaped(path: str) -> str:
    """A path of `mountinfo`, which has spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
