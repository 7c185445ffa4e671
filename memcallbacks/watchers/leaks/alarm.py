"""Stores each verdict on a variable, and warns once, while there is time to act."""

import os
from dataclasses import replace
from typing import NamedTuple

from memcallbacks.capture.ranks import count as rank_count
from memcallbacks.diagnosis.holders import advice_for, message_for, outlook
from memcallbacks.store.notes import LEAK, Growth
from memcallbacks.store.schema import StepRow
from memcallbacks.units import MIB, format_bytes
from memcallbacks.watchers.base import Fit
from memcallbacks.watchers.host import host_room
from memcallbacks.watchers.leaks.clock import WalkTime

_URGENT = 10  # memory would be full before this many times as many steps again
_SURE_AFTER = 32  # steps of growth


class _Climb(NamedTuple):
    """Where a climb of tensor memory is, without the models' state; and how far its step went above that."""

    time: WalkTime
    level: int
    passing: int


class Alarm:
    """Stores verdicts and warns. Its methods take the last step's rows, and how many steps grew."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self.has_failed = False  # in the last step, so that nothing tells how much room there is
        self._noted: dict[tuple[str, str], tuple[Growth, bool]] = {}
        self._climbed_from: _Climb | None = None
        self.last_level: int | None = None  # of tensors, a step before the last

    def report(self, growth: Growth, rows: list[StepRow], steps: int, *, is_sure: bool) -> None:
        is_news = (growth, self.has_failed) != self._noted.get((growth.holder, growth.scope))
        self._noted[growth.holder, growth.scope] = growth, self.has_failed
        if growth.is_leak and growth.form != "cycle" and not self.has_failed:
            growth = _with_outlook(growth, rows)
        if is_news:
            self._fit.writer.note(growth)
        is_urgent = growth.steps_left is not None and growth.steps_left < _URGENT * steps * growth.ranks
        if growth.is_leak and (is_sure or is_urgent or growth.form == "cycle"):
            self._warn(f"{message_for(growth)} {advice_for(growth)}")

    def follow_unheld(self, time: WalkTime, state_bytes: int, rows: list[StepRow]) -> None:
        """Tensor memory climbs, and no variable explains it. Ask for a trace, and warn if it is urgent."""
        level = min(time.allocated or 0, self.last_level or 0)  # one large batch is no growth
        passing = sum((row["peak_bytes"] or 0) - (row["allocated_bytes"] or 0) for row in rows)
        then, now = self._climbed_from, _Climb(time, level - state_bytes, passing)
        if then is None or now.level <= then.level:
            self._climbed_from = now
            return
        size, steps = now.level - then.level, time.step - then.time.step
        if size < MIB:
            return
        self._fit.schedule.request(1, time.step)
        device = rows[-1]["device"]
        if steps < _SURE_AFTER or now.passing - then.passing > size / 4:  # larger batches leave more behind
            return
        if (room := _room(device, rows)) and room < _URGENT * size:
            is_by_epoch = time.epoch > then.time.epoch + 1 and time.position == then.time.position == 0
            length, unit = (time.epoch - then.time.epoch, "epoch") if is_by_epoch else (steps, "step")
            growth = f"tensors have grown by {format_bytes(size)} since step {then.time.step}."
            self._warn(f"{growth}{outlook(room / size * length, device, unit)} See `results.findings()`.")

    def _warn(self, message: str) -> None:
        self._fit.warn_once(LEAK, f"memory is leaking: {message}")


def _with_outlook(growth: Growth, rows: list[StepRow]) -> Growth:
    device = growth.device or "cpu"
    rates = {"cpu": growth.rss_per_step if growth.graphs_per_step else growth.host_bytes_per_step}
    rates[device] = max(growth.tensor_bytes_per_step + growth.saved_bytes_per_step, rates.get(device, 0))
    left = [(room / rate, name) for name, rate in rates.items() if rate and (room := _room(name, rows))]
    if not left:
        return growth
    steps_left, place = min(left)
    sharing = _ranks_on_this_host() if place == "cpu" else 1
    return replace(growth, steps_left=round(steps_left), fills=place, ranks=sharing)


def _ranks_on_this_host() -> int:
    """How many ranks share the host's memory, or 1 if the launcher does not say."""
    told = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or ""
    is_one_host = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    return min(int(told), rank_count()) if told.isdecimal() else rank_count() if is_one_host else 1


def _room(device: str, rows: list[StepRow]) -> int | None:
    if device == "cpu":
        return host_room()
    for row in rows:
        if row["device"] == device and (total := row.get("device_total_bytes")) and row["peak_bytes"]:
            elsewhere = max((row.get("device_used_bytes") or 0) - (row["reserved_bytes"] or 0), 0)
            return max(total - elsewhere - row["peak_bytes"], 1)
    return None
