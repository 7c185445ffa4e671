"""From a stretch's gauges to the rows that are stored, one per device."""

from memcallbacks.capture.counters.process import HEAP, RSS
from memcallbacks.capture.readings import PROCESS, Key, Stretch, difference
from memcallbacks.store.schema import Row

# Accelerator gauges whose level at a step's end is stored, as `<name>_bytes`.
_EXTRAS = ("inactive_split", "rounding", "outside", "device_used", "device_total")


def step_rows(identity: Row, step: Stretch, gap: Stretch, devices: list[str]) -> list[Row]:
    rows = []
    for device in devices or ["cpu"]:  # with no device watched, the process's figures still need a row
        row = _row(identity, step, device)
        row["time_s"] = step.time_s
        row["rss_peak_exact"] = step.is_exact(RSS)
        row["gap_peak_bytes"] = gap.peaks.get((device, "allocated"))
        if device != "cpu":
            row["alloc_retries"] = _delta(step, (device, "alloc_retries"))
            row["pinned_bytes"] = step.end((PROCESS, "pinned"))
            row.update({f"{name}_bytes": step.end((device, name)) for name in _EXTRAS})
        rows.append(row)
    return rows


def epoch_rows(identity: Row, epoch: Stretch, last_step: int, devices: list[str]) -> list[Row]:
    rows = []
    for device in devices or ["cpu"]:
        peak_step = epoch.peak_steps.get((device, "allocated"))
        rows.append(
            _row(identity, epoch, device)
            | {
                "delta_bytes": _delta(epoch, (device, "allocated")),
                "peak_step": None if peak_step is None else min(peak_step, last_step),
                "start_rss_bytes": epoch.start(RSS),
                "heap_used_bytes": epoch.delta(HEAP),
                "heap_peak_bytes": difference(epoch.peaks.get(HEAP), epoch.start(HEAP)),
                "driver_peak_bytes": epoch.peaks.get((device, "driver")),
                "device_used_peak_bytes": epoch.peaks.get((device, "device_used")),
            }
        )
    return rows


def region_rows(identity: Row, region: Stretch, devices: list[str]) -> list[Row]:
    return [
        _row(identity, region, device)
        | {"time_s": region.time_s, "delta_bytes": _delta(region, (device, "allocated"))}
        for device in devices or ["cpu"]
    ]


def _start(stretch: Stretch, key: Key) -> int | None:
    """An accelerator has no gauges until the process first uses it, and till then it held nothing."""
    is_new = key[0] != "cpu" and key not in stretch.first and stretch.end(key) is not None
    return 0 if is_new else stretch.start(key)


def _delta(stretch: Stretch, key: Key) -> int | None:
    return difference(stretch.end(key), _start(stretch, key))


def _row(identity: Row, stretch: Stretch, device: str) -> Row:
    allocated = (device, "allocated")
    # The CPU has no cache, so its three levels are one.
    active, reserved = (
        (allocated, allocated) if device == "cpu" else ((device, "active"), (device, "reserved"))
    )
    return {
        **identity,
        "device": device,
        "duration_s": stretch.duration_s,
        "start_bytes": _start(stretch, allocated),
        "start_active_bytes": _start(stretch, active),
        "start_reserved_bytes": _start(stretch, reserved),
        "allocated_bytes": stretch.end(allocated),
        "active_bytes": stretch.end(active),
        "reserved_bytes": stretch.end(reserved),
        "peak_bytes": stretch.peaks.get(allocated),
        "peak_active_bytes": stretch.peaks.get(active),
        "peak_reserved_bytes": stretch.peaks.get(reserved),
        "peak_exact": stretch.is_exact(allocated),
        "rss_bytes": stretch.end(RSS),
        "rss_peak_bytes": stretch.peaks.get(RSS),
    }
