"""What the summary, the page and `--json` all say first."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from memcallbacks.analysis.epochs import epochs
from memcallbacks.analysis.peak import peak
from memcallbacks.diagnosis import findings
from memcallbacks.diagnosis.oom import oom
from memcallbacks.reports.detail import Detail, sizes_are_requested
from memcallbacks.reports.formatting import counted
from memcallbacks.store.run_data import ANYWHERE, Records, Where, listing
from memcallbacks.units import format_bytes

_ENDINGS = {
    "failed": "Ended by an exception",
    "killed": "Killed before the end",
    "interrupted": "Interrupted",
    "stopped": "Tracking stopped early, so steps are missing",
    "running": "Still running",
    "missing": "No data",
}
COMPILED_NOTE = (
    "Part of the model is compiled. Its ops are attributed only to the compiled region, not to the modules "
    "in it; track an uncompiled run to see those."
)


def ranks_by_ending(records: Records) -> dict[str, list[int]]:
    """The ranks that did not finish, under their status or under "missing"."""
    endings = defaultdict(list)
    for rank in records.ranks():
        endings[records.status(rank)].append(rank)
    endings["missing"] = records.missing_ranks()
    return {ending: endings[ending] for ending in _ENDINGS if endings[ending]}


def describe_endings(endings: dict[str, list[int]]) -> str:
    return " ".join(
        f"{_ENDINGS[ending]}: rank{'s' * (len(ranks) > 1)} {listing(ranks, 6)}."
        for ending, ranks in endings.items()
    )


@dataclass
class Overview:
    """The peak and the findings are those of the whole run; the rest is about the rank that has the peak."""

    records: Records

    def __post_init__(self) -> None:
        self.ranks = self.records.ranks()
        self.peak = peak(self.records, ANYWHERE)
        self.findings = findings(self.records, ANYWHERE)
        self.oom = oom(self.records)
        first = self.ranks[0] if self.ranks else None
        self.where = Where(
            first if self.peak.global_rank is None else self.peak.global_rank, self.peak.device
        )

    @cached_property
    def other_findings(self) -> pd.DataFrame:
        """Without the one that `oom` tells in full, and with their place where the run has several."""
        table = self.findings[self.findings["kind"] != "oom"] if self.oom else self.findings
        return table.assign(message=[self._placed(finding) for finding in table.itertuples()])

    def _placed(self, finding: Any) -> str:
        places = []
        if len(self.ranks) > 1 and pd.notna(finding.global_rank):
            places.append(f"rank {finding.global_rank}")
        if self.steps["device"].nunique() > 1 and pd.notna(finding.device):
            places.append(finding.device)
        unsaid = [place for place in places if place not in finding.message.lower()]
        return f"({', '.join(unsaid)}) {finding.message}" if unsaid else finding.message

    @cached_property
    def steps(self) -> pd.DataFrame:
        columns = ["step", "device", "traced", "peak_bytes", "rss_peak_bytes"]
        return self.records.frame("steps", Where(self.where.global_rank), columns)

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """Training comes first in each, though the validation inside it ends before it."""
        table = epochs(self.records, self.where)
        table = table.assign(later=table["stage"] != "train")
        return table.sort_values(["fit", "epoch", "later"], kind="stable").drop(columns="later")

    @cached_property
    def detail(self) -> Detail | None:
        traced = self.peak if self.peak.traced else self.peak.highest_traced
        if traced is None:
            return None
        return Detail.highest(self.records, Where(traced.global_rank, traced.device), traced.step)

    @cached_property
    def extent(self) -> str:
        """How much was recorded, in a sentence or two."""
        steps = self.steps
        if steps.empty:
            return "No step has been recorded."
        traced = steps.loc[steps["traced"].fillna(False), "step"].nunique()
        parts = [f"{counted(steps['step'].nunique(), 'step')}, {traced or 'none'} traced."]
        if sizes_are_requested(self.records):
            parts.append("Sizes are requested bytes.")
        if len(self.ranks) > 1:
            standing = "one" if self.peak.peak_bytes is None else "the highest"
            parts.insert(0, f"Rank {self.where.global_rank}, {standing} of {len(self.ranks)} ranks, has")
        others = steps[steps["device"] != self.peak.device].groupby("device")["peak_bytes"].max().dropna()
        if len(others):
            peaks = ", ".join(f"{device} {format_bytes(size)}" for device, size in others.items())
            parts.append(f"Other peaks: {peaks}.")
        if pd.notna(rss := steps["rss_peak_bytes"].max()):
            parts.append(f"The whole process (RSS) reached {format_bytes(rss)}.")
        return " ".join(parts)

    @cached_property
    def endings(self) -> str:
        endings = ranks_by_ending(self.records)
        if self.ranks and self.records.status(self.ranks[0]) == "finished":
            endings.pop("running", None)  # rank 0 prints its summary while the others are closing
        return describe_endings(endings)

    @cached_property
    def notes(self) -> list[str]:
        """One for each topic, since ranks tend to say the same."""
        said: dict[str, str] = {}
        for rank in self.ranks:
            for note in self.records.notes(rank):
                if note["kind"] == "message" and (message := str(note.get("message") or "")):
                    said.setdefault(str(note.get("topic") or message), message)
        said.pop("leak", None)  # the findings have the last word on that
        compiled = self.detail is not None and self.detail.ops["compiled"].any()
        return [*said.values(), *([COMPILED_NOTE] if compiled else [])]
