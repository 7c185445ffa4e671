"""One row of `findings()`, and the table of them."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields, replace

import pandas as pd

SEVERITIES = ("error", "warning", "info")
_NUMBERS = ("size_bytes", "global_rank", "step")


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    message: str
    advice: str
    holder: str | None = None
    source: str | None = None
    size_bytes: int | None = None
    global_rank: int | None = None
    device: str | None = None
    step: int | None = None


def to_table(found: Iterable[Finding]) -> pd.DataFrame:
    """The most severe first, then the largest. What several ranks share is the worst rank's row alone."""
    ordered = sorted(found, key=lambda each: (SEVERITIES.index(each.severity), -(each.size_bytes or 0)))
    alike: dict[object, list[Finding]] = {}
    for each in ordered:
        alike.setdefault((each.kind, each.holder), []).append(each)
    others = {key: len({each.global_rank for each in group}) - 1 for key, group in alike.items()}
    rows = []
    for each in ordered:
        key = (each.kind, each.holder)
        if each.global_rank == alike[key][0].global_rank:
            also = f" Also seen on {others[key]} other rank{'s' * (others[key] > 1)}." if others[key] else ""
            rows.append(astuple(replace(each, message=each.message + also)))
    table = pd.DataFrame(rows, columns=[field.name for field in fields(Finding)], dtype=object)
    return table.astype(dict.fromkeys(_NUMBERS, "Int64"))
