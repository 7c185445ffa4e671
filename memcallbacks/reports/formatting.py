"""Users' names and our numbers, made fit to show."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from rich.cells import cell_len

from memcallbacks.units import GIB, KIB, MIB

LEAST_SHARE = 0.005  # any less would read as 0%


def from_here(path: Path | str) -> Path | str:
    """A path from the current folder on, if it lies below that."""
    with suppress(OSError):  # the current folder may be gone
        if isinstance(path, Path) and Path.cwd() in path.parents:
            return path.relative_to(Path.cwd())
    return path


def shortened(text: str, width: int) -> str:
    """A name cut to a width, at a dot if one is near. Its end says more than its start."""
    if cell_len(text) <= width:
        return text
    end = text[2 - width :]
    while cell_len(end) > width - 2:  # some characters take two columns
        end = end[1:]
    return ".." + (end.partition(".")[2] if "." in end[: width // 3] else end)


def path_parts(address: Any) -> list[str]:
    """The names along a run's folder or URL."""
    return re.findall(r"[^/\\]+", str(address or ""))


def unit_for(highest: float) -> tuple[int, str]:
    """The unit of an axis that reaches this many bytes."""
    return (GIB, "GiB") if highest >= 2 * GIB else (KIB, "KiB") if highest < MIB else (MIB, "MiB")


def percent(share: float) -> str:
    return f"{share:.0%}" if share > LEAST_SHARE else "<1%"


def telling_epochs(epochs: pd.DataFrame, most: int) -> list[int]:
    """The positions of the highest epoch, the last, and the first, which builds the optimizer's state."""
    measure = "peak_bytes" if epochs["peak_bytes"].notna().any() else "rss_peak_bytes"
    highest, last = int(epochs[measure].fillna(0).to_numpy().argmax()), len(epochs) - 1
    from_the_ends = (row for away in range(min(most, len(epochs))) for row in (last - away, away))
    return sorted(list(dict.fromkeys([highest, *from_the_ends]))[:most])


def plain_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table's rows in JSON's own types: whole numbers stay whole, and unknown is None."""
    return json.loads(table.to_json(orient="records", double_precision=9) or "[]")
