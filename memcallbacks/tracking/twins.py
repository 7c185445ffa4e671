"""Finds the traced step that a step repeats, and the blocks in which the two differ."""

from array import array
from collections.abc import Hashable
from typing import NamedTuple

from memcallbacks.capture.engine import Slack
from memcallbacks.events.decoder import Decoded
from memcallbacks.events.model import Site
from memcallbacks.store.schema import SlackRow, StepRow, set_peak_site

_MOST_TWINS = 1024  # those that were of use last


class _Device(NamedTuple):
    """One device in a traced step."""

    peak_site: Site
    older_bytes: int  # of the blocks from before the step that have a name, or that it frees
    older_frees: "array[int]"  # the moments of those frees


class _Twin(NamedTuple):
    step: int
    slack: Slack
    devices: dict[str, _Device]


class Repeat(NamedTuple):
    """A step that repeats `twin`. `extra` has, by device and moment, how much larger its own blocks are."""

    twin: _Twin
    extra: dict[str, dict[int, int]]

    def complete(self, rows: list[StepRow]) -> list[SlackRow]:
        """Complete the step's rows of `steps`, and give those of `slack`."""
        slack_rows = []
        for row in rows:
            row["same_as_step"], device = self.twin.step, row["device"]
            if extra := self.extra.get(device):  # so its peak may be elsewhere than the twin's
                identity = SlackRow(step=row["step"], global_rank=row["global_rank"], device=device)
                slack_rows.append(identity | {"moments": tuple(extra), "extra_bytes": tuple(extra.values())})
            else:
                set_peak_site(row, self.twin.devices[device].peak_site)
        return slack_rows


class Twins:
    """The traced steps that later ones may repeat, by signature."""

    def __init__(self) -> None:
        self._twins: dict[Hashable, _Twin] = {}

    def add(self, signature: Hashable, slack: Slack, rows: list[StepRow], decoded: Decoded) -> None:
        devices = {row["device"]: _device(decoded, row["device"]) for row in rows}
        self._twins[signature] = _Twin(rows[0]["step"], slack, devices)
        if len(self._twins) > _MOST_TWINS:
            del self._twins[next(iter(self._twins))]

    def find(self, signature: Hashable, slack: Slack, rows: list[StepRow]) -> Repeat | None:
        twin = self._twins.pop(signature, None)
        if twin is None:
            return None
        self._twins[signature] = twin
        repeat = Repeat(twin, {})
        for row in rows:
            name = row["device"]
            needed_bytes = twin.devices[name].older_bytes
            if slack != twin.slack:
                frees = set(twin.devices[name].older_frees)
                extra = repeat.extra[name] = _extra(slack.on(name), twin.slack.on(name), frees)
                needed_bytes += sum(extra[moment] for moment in frees.intersection(extra))
            if (row["start_bytes"] or 0) < needed_bytes:  # its start could not hold the twin's tensors
                return None
        return repeat


def _device(decoded: Decoded, name: str) -> _Device:
    older = [row for row in decoded.storages if row.born_op is None and row.device == name]
    size = sum(row.size_bytes for row in older if row.category != "other" or row.tensor or row.freed_moment)
    frees = array("I", [row.freed_moment for row in older if row.freed_moment])
    return _Device(decoded.peak_site(name), size, frees)


def _extra(own: dict[int, int], twins: dict[int, int], older_frees: set[int]) -> dict[int, int]:
    """Each block counts once: at its birth, or if it is older than the step, at its free."""
    differing = {moment for moment, size in own.items() ^ twins.items() if size > 0 or moment in older_frees}
    return {moment: abs(own.get(moment, 0)) - abs(twins.get(moment, 0)) for moment in sorted(differing)}
