"""What the summary, the page and `--json` all say first."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from memcallbacks.analysis.epochs import epochs
from memcallbacks.analysis.peak import highest_levels, peak
from memcallbacks.analysis.selection import highest, traced_steps
from memcallbacks.analysis.traced_step import TracedStep
from memcallbacks.diagnosis import findings
from memcallbacks.diagnosis.oom import OutOfMemory, oom
from memcallbacks.reports.formatting import unit_for
from memcallbacks.savings import savings, to_table
from memcallbacks.store.notes import DOUBT, LEAK, LEAK_SEARCH, Message, only
from memcallbacks.store.run_data import NO_FILTER, Filter, RunData, listing
from memcallbacks.units import counted, format_bytes

_ENDINGS = {
    "failed": "Ended by an exception",
    "killed": "Killed before the end",
    "interrupted": "Interrupted",
    "stopped": "Tracking stopped early, so steps are missing",
    "running": "Still running",
    "missing": "No data",
}
_MAPPED_NOTE = (
    "Part of the model is compiled. A fused kernel counts for the last module in it, and backward's ops in "
    "repeated layers may count for the module around them."
)
_UNMAPPED_NOTE = (
    "Part of the model is compiled. Its ops are attributed only to the compiled region, not to the modules "
    "in it; track an uncompiled run to see those."
)


def describe_endings(status: Mapping[int, str], missing_ranks: list[int]) -> str:
    """A sentence for each way in which ranks did not finish. It is empty if all did."""
    status = {**status, **dict.fromkeys(missing_ranks, "missing")}
    by_ending = {ending: [rank for rank in status if status[rank] == ending] for ending in _ENDINGS}
    return " ".join(
        f"{_ENDINGS[ending]}: rank{'s' * (len(ranks) > 1)} {listing(ranks, 6)}."
        for ending, ranks in by_ending.items()
        if ranks
    )


@dataclass
class Overview:
    """The first facts about a run. All but the peak and the findings are about the rank that has the peak."""

    run: RunData

    def __post_init__(self) -> None:
        self.ranks = self.run.ranks()
        self.peak = peak(self.run, NO_FILTER)
        first = self.ranks[0] if self.ranks else None
        rank = first if self.peak.global_rank is None else self.peak.global_rank
        self.where = Filter(rank, self.peak.device)

    @cached_property
    def findings(self) -> pd.DataFrame:
        return findings(self.run, NO_FILTER)

    @cached_property
    def oom(self) -> OutOfMemory | None:
        return oom(self.run)

    @cached_property
    def other_findings(self) -> pd.DataFrame:
        """The findings without the one that `oom` tells in full, and with their rank and device."""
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
        return self.run.frame("steps", Filter(self.where.global_rank), ["step", "device", "traced"])

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """The epochs, with training first in each, though the validation inside it ends before it."""
        table = epochs(self.run, self.where)
        table = table.assign(later=table["stage"] != "train")
        return table.sort_values(["fit", "epoch", "later"], kind="stable").drop(columns="later")

    @cached_property
    def traced_step(self) -> TracedStep | None:
        """The step that has the peak, or else the highest one that was traced."""
        traced = self.peak if self.peak.traced else self.peak.highest_traced
        if traced is None:
            return None
        return highest(traced_steps(self.run, Filter(traced.global_rank, traced.device), traced.step))

    @cached_property
    def savings(self) -> pd.DataFrame:
        """The changes that would lower the peak. There are none if no step was traced."""
        return savings(self.run, self.where) if self.traced_step else to_table([])

    @property
    def savings_title(self) -> str:
        is_partial = not (self.savings.empty or self.peak.traced or self.peak.between_steps)
        return f"To lower step {self.savings['step'].iloc[0]}" if is_partial else "To lower the peak"

    @cached_property
    def extent(self) -> str:
        """How much was recorded, in a sentence or two."""
        steps = self.steps
        if steps.empty:
            return "No step has been recorded."
        traced = steps.loc[steps["traced"].fillna(False), "step"].nunique()
        parts = [f"{counted(steps['step'].nunique(), 'step')}, {traced or 'none'} traced."]
        if self.run.sizes_are_requested:
            parts.append("Sizes are requested bytes.")
        if len(self.ranks) > 1:
            standing = "one" if self.peak.peak_bytes is None else "the highest"
            parts.insert(0, f"Rank {self.where.global_rank}, {standing} of {len(self.ranks)} ranks, has")
        highs = highest_levels(self.run, Filter(self.where.global_rank))
        others = highs.loc[highs.index != self.peak.device, "peak_bytes"].dropna()
        if len(others):
            peaks = ", ".join(f"{device} {format_bytes(size)}" for device, size in others.items())
            parts.append(f"Other peaks: {peaks}.")
        if pd.notna(self._highest_rss):
            parts.append(f"The whole process (RSS) reached {self.format_rss(self._highest_rss)}.")
        return " ".join(parts)

    @cached_property
    def _highest_rss(self) -> float:
        return highest_levels(self.run, Filter(self.where.global_rank))["rss_peak_bytes"].max()

    def format_rss(self, size: float) -> str:
        """An RSS in the unit of the run's highest, so that all of them can be compared at a glance."""
        unit, name = unit_for(self._highest_rss)
        return f"{size / unit:.{2 if name == 'GiB' else 1}f} {name}"

    @cached_property
    def origin(self) -> str:
        """A sentence if the run was simulated, and else nothing."""
        card = self.run.simulated
        return f"Simulated on {card}: no real GPU ran this, and its times mean nothing." if card else ""

    @cached_property
    def endings(self) -> str:
        status = {rank: self.run.status(rank) for rank in self.ranks}
        if self.ranks and status[self.ranks[0]] == "finished":  # the others may be closing
            status = {rank: ending for rank, ending in status.items() if ending != "running"}
        return describe_endings(status, self.run.missing_ranks())

    @cached_property
    def messages(self) -> dict[str, str]:
        """What the tracker warned of, by topic. Ranks tend to say the same, so the first counts."""
        messages: dict[str, str] = {}
        for note in only(Message, (note for rank in self.ranks for note in self.run.notes(rank))):
            messages.setdefault(note.topic, note.message)
        return messages

    @property
    def doubts(self) -> dict[str, str]:
        """What a simulated run may have wrong, by topic."""
        return {topic: message for topic, message in self.messages.items() if topic.startswith(DOUBT)}

    @property
    def leak_search_faults(self) -> list[str]:
        return [message for topic, message in self.messages.items() if topic in LEAK_SEARCH]

    @cached_property
    def notes(self) -> list[str]:
        notes = [text for topic, text in self.messages.items() if topic != LEAK]  # findings tell of leaks
        if self.traced_step and (ops := self.traced_step.ops)["compiled"].any():
            # An import, an older run or an unknown backend has one place for a whole region.
            places = ops.loc[ops["compiled"].fillna(False), ["module", "source", "library_source"]].dropna(
                how="all"
            )
            is_mapped = "imported_from" not in self.run.manifest and len(places.drop_duplicates()) > 1
            notes.append(_MAPPED_NOTE if is_mapped else _UNMAPPED_NOTE)
        return notes
