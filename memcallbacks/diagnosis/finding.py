"""One row of `findings()`, and the table of them."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields, replace

import pandas as pd

from memcallbacks.units import counted

SEVERITIES = ("error", "warning", "info")
_NUMBERS = ("size_bytes", "global_rank", "step")


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or could be better, with its evidence and a fix."""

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
    subject: str = ""  # tells apart the findings of one kind, such as a leak of tensors and one of RSS

    @property
    def problem(self) -> tuple[str | None, ...]:
        """What findings of several ranks have in common if they are about the same problem."""
        return self.kind, self.subject, self.source, self.device and self.device.partition(":")[0]


def ranked(found: Iterable[Finding]) -> list[Finding]:
    """The most severe first, then the largest. What several ranks share is the worst rank's alone."""
    ordered = sorted(found, key=lambda each: (SEVERITIES.index(each.severity), -(each.size_bytes or 0)))
    ranks_with: dict[object, dict[int | None, None]] = {}
    for each in ordered:
        ranks_with.setdefault(each.problem, {})[each.global_rank] = None
    kept = []
    for each in ordered:
        worst, *others = ranks_with[each.problem]
        if each.global_rank == worst:
            also = f" Also seen on {counted(len(others), 'other rank')}." if others else ""
            kept.append(replace(each, message=each.message + also))
    return kept


def to_table(found: Iterable[Finding]) -> pd.DataFrame:
    rows = [astuple(each) for each in found]
    table = pd.DataFrame(rows, columns=[field.name for field in fields(Finding)], dtype=object)
    return table.drop(columns="subject").astype(dict.fromkeys(_NUMBERS, "Int64"))
