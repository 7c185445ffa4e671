"""Stores each verdict on a variable, and warns once, while there is time to act."""

from dataclasses import replace

from memcallbacks.diagnosis.holders import advice_for, message_for, outlook
from memcallbacks.store.notes import LEAK, Holder
from memcallbacks.store.schema import StepRow
from memcallbacks.units import format_bytes
from memcallbacks.watchers.base import Fit
from memcallbacks.watchers.host import host_room

_URGENT = 10  # memory would be full before this many times as many steps again


class Alarm:
    """`rows` are those of the last step, and `steps` those over which the growth was seen."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._noted: dict[tuple[str, str], Holder] = {}

    def report(self, word: Holder, rows: list[StepRow], steps: int, *, is_sure: bool) -> None:
        is_news = word != self._noted.get((word.holder, word.scope))
        self._noted[word.holder, word.scope] = word
        if word.is_leak and word.form != "cycle":
            word = _with_outlook(word, rows)
        if is_news:
            self._fit.writer.note(word)
        is_urgent = word.steps_left is not None and word.steps_left < _URGENT * steps
        if word.is_leak and (is_sure or is_urgent or word.form == "cycle"):
            self._warn(f"{message_for(word)} {advice_for(word)}")

    def report_unheld(self, size: int, steps: int, rows: list[StepRow]) -> None:
        device = rows[-1]["device"]
        if (room := _room(device, rows)) and room < _URGENT * size:
            growth = f"tensors have grown by {format_bytes(size)} in {steps:,} steps."
            self._warn(f"{growth}{outlook(room / size * steps, device)} See `results.findings()`.")

    def _warn(self, message: str) -> None:
        self._fit.say(LEAK, f"memory is leaking: {message}")


def _with_outlook(word: Holder, rows: list[StepRow]) -> Holder:
    device = word.device or "cpu"
    rates = {"cpu": word.rss_per_step if word.graphs_per_step else word.host_bytes_per_step}
    rates[device] = max(word.tensor_bytes_per_step + word.saved_bytes_per_step, rates.get(device, 0))
    left = [(room / rate, name) for name, rate in rates.items() if rate and (room := _room(name, rows))]
    if not left:
        return word
    steps_left, place = min(left)
    return replace(word, steps_left=round(steps_left), fills=place)


def _room(device: str, rows: list[StepRow]) -> int | None:
    if device == "cpu":
        return host_room()
    for row in rows:
        if row["device"] == device and (total := row.get("device_total_bytes")) and row["peak_bytes"]:
            elsewhere = max((row.get("device_used_bytes") or 0) - (row["reserved_bytes"] or 0), 0)
            return max(total - elsewhere - row["peak_bytes"], 1)
    return None
