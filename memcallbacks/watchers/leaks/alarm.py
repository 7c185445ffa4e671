"""Stores each verdict on a variable, and warns once, while there is time to act."""

from dataclasses import replace

from memcallbacks.diagnosis.holders import advice_for, message_for, outlook
from memcallbacks.store.notes import LEAK, Growth
from memcallbacks.store.schema import StepRow
from memcallbacks.units import format_bytes
from memcallbacks.watchers.base import Fit
from memcallbacks.watchers.host import host_room

_URGENT = 10  # memory would be full before this many times as many steps again


class Alarm:
    """Stores verdicts and warns. Its methods take the last step's rows, and how many steps grew."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._noted: dict[tuple[str, str], Growth] = {}

    def report(self, growth: Growth, rows: list[StepRow], steps: int, *, is_sure: bool) -> None:
        is_news = growth != self._noted.get((growth.holder, growth.scope))
        self._noted[growth.holder, growth.scope] = growth
        if growth.is_leak and growth.form != "cycle":
            growth = _with_outlook(growth, rows)
        if is_news:
            self._fit.writer.note(growth)
        is_urgent = growth.steps_left is not None and growth.steps_left < _URGENT * steps
        if growth.is_leak and (is_sure or is_urgent or growth.form == "cycle"):
            self._warn(f"{message_for(growth)} {advice_for(growth)}")

    def report_unheld(self, size: int, steps: int, rows: list[StepRow]) -> None:
        device = rows[-1]["device"]
        if (room := _room(device, rows)) and room < _URGENT * size:
            growth = f"tensors have grown by {format_bytes(size)} in {steps:,} steps."
            self._warn(f"{growth}{outlook(room / size * steps, device)} See `results.findings()`.")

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
    return replace(growth, steps_left=round(steps_left), fills=place)


def _room(device: str, rows: list[StepRow]) -> int | None:
    if device == "cpu":
        return host_room()
    for row in rows:
        if row["device"] == device and (total := row.get("device_total_bytes")) and row["peak_bytes"]:
            elsewhere = max((row.get("device_used_bytes") or 0) - (row["reserved_bytes"] or 0), 0)
            return max(total - elsewhere - row["peak_bytes"], 1)
    return None
