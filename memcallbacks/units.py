"""Sizes, counts, module names and source lines as people read and type them."""

import numbers
import re
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction

from memcallbacks.errors import UsageError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|(b|bytes?))?", re.IGNORECASE | re.ASCII)
_INDEX = re.compile(r"(\d+)(?=\.|$)", re.ASCII)  # it ends a part of a module's name


def format_bytes(size: float | None, *, signed: bool = False) -> str:
    """`1536` reads "1.5 KiB". Anything that is not a number (None, NaN, NA) reads "unknown"."""
    if not isinstance(size, numbers.Real) or size != size:
        return "unknown"
    sign = "+" if signed and size > 0 else ""
    for unit, name, digits in ((TIB, "TiB", 2), (GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)):
        if abs(size) >= unit:
            return f"{sign}{size / unit:.{digits}f} {name}"
    return f"{sign}{size:.0f} B"


def parse_size(size: int | float | str) -> int:
    """Bytes from a number or from text: `GB` is decimal; `GiB`, `Gi` and a bare `g` are binary."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= size < float("inf"):
        return int(size)
    match = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    if match is None or ("." in match[1] and not match[2]):
        raise UsageError(f"{size!r} is not a clear size. Write a number and a unit, such as 1.5GiB or 512MB.")
    number, prefix, suffix, _ = match.groups()
    if prefix and prefix.isupper() and suffix == "b":
        raise UsageError(f"{size!r} could mean bits or bytes. Write {number}{prefix}B or {number}{prefix}iB.")
    base = 1000 if (suffix or "").lower() == "b" else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * base**power)


def max_known(sizes: Iterable[int | None]) -> int | None:
    return max((size for size in sizes if size is not None), default=None)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def lineage(module: str) -> list[str]:
    """A module's name after those of its ancestors: `a.b` gives "", `a` and `a.b`."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def fold_names(names: Iterable[str]) -> dict[str, str]:
    """Each module's name with a star for the index of its repeat: `layers.3.fc1` gives `layers.*.fc1`.

    Among names that differ only in their numbers, the index is the number with the most values. Those
    before it count stages, and are folded too if they vary. Those after it tell a layer's parts apart.
    """
    families = defaultdict(list)
    for name in names:
        pieces = _INDEX.split(name)  # text and numbers by turns
        families[tuple(pieces[::2])].append(pieces)
    folded = {}
    for family in families.values():
        counts = [len(set(column)) for column in zip(*family, strict=True)]
        stars = [place for place in range(counts.index(max(counts)) + 1) if counts[place] > 1]
        for pieces in family:
            folded["".join(pieces)] = "".join("*" if n in stars else piece for n, piece in enumerate(pieces))
    return folded


def short_source(source: str) -> str:
    """`train.py:41` from a full `path:line`."""
    return re.split(r"[/\\]", source)[-1]
