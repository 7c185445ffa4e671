"""Turns the readings of a step, an epoch or a region into the rows that are stored, one per device."""

from memcallbacks.capture.counters.process import HEAP, RSS
from memcallbacks.capture.readings import PROCESS, Interval, Key, PeakSite, difference
from memcallbacks.store.schema import EpochRow, RegionRow, StepRow, set_peak_site


def step_row(identity: StepRow, step: Interval, gap: Interval, device: str) -> StepRow:
    row = identity.copy()
    _add_all_levels(row, step, device)
    row["time_s"] = step.time_s
    row["rss_peak_exact"] = step.is_exact(RSS)
    row["gap_peak_bytes"] = gap.peaks.get((device, "allocated"))
    if found := gap.sites.get((device, "allocated")):
        row["gap_peak_op"], row["gap_peak_source"] = found.site.op, found.site.source
        row["gap_peak_function"], row["gap_peak_callback"] = found.caller
    if device != "cpu":
        row["alloc_retries"] = _delta(step, (device, "alloc_retries"))
        row["pinned_bytes"] = step.end((PROCESS, "pinned"))
        row["inactive_split_bytes"] = step.end((device, "inactive_split"))
        row["rounding_bytes"] = step.end((device, "rounding"))
        row["outside_bytes"] = step.end((device, "outside"))
        row["device_used_bytes"] = step.end((device, "device_used"))
        row["device_total_bytes"] = step.end((device, "device_total"))
    return row


def epoch_row(identity: EpochRow, epoch: Interval, last_step: int, device: str) -> EpochRow:
    row, peak_step = identity.copy(), epoch.peak_steps.get((device, "allocated"))
    _add_all_levels(row, epoch, device)
    row["delta_bytes"] = _delta(epoch, (device, "allocated"))
    row["peak_step"] = None if peak_step is None else min(peak_step, last_step)
    row["start_rss_bytes"] = epoch.start(RSS)
    row["heap_used_bytes"] = _delta(epoch, HEAP)
    row["heap_peak_bytes"] = difference(epoch.peaks.get(HEAP), epoch.start(HEAP))
    row["driver_peak_bytes"] = epoch.peaks.get((device, "driver"))
    row["device_used_peak_bytes"] = epoch.peaks.get((device, "device_used"))
    return row


def region_row(identity: RegionRow, region: Interval, device: str) -> RegionRow:
    row = identity.copy()
    _add_allocated(row, region, device)
    row["delta_bytes"] = _delta(region, (device, "allocated"))
    return row


def _add_allocated(row: StepRow | EpochRow | RegionRow, interval: Interval, device: str) -> None:
    allocated = (device, "allocated")
    row["device"], row["duration_s"] = device, interval.duration_s
    row["start_bytes"], row["allocated_bytes"], row["peak_bytes"] = _levels(interval, allocated)
    row["peak_exact"] = interval.is_exact(allocated)


def _add_all_levels(row: StepRow | EpochRow, interval: Interval, device: str) -> None:
    _add_allocated(row, interval, device)
    site, caller = interval.sites.get((device, "allocated")) or PeakSite()
    set_peak_site(row, site)
    row["peak_function"], row["peak_callback"] = caller
    has_cache = device != "cpu"  # without one, the three levels are the same
    active = _levels(interval, (device, "active" if has_cache else "allocated"))
    reserved = _levels(interval, (device, "reserved")) if has_cache else active
    row["start_active_bytes"], row["active_bytes"], row["peak_active_bytes"] = active
    row["start_reserved_bytes"], row["reserved_bytes"], row["peak_reserved_bytes"] = reserved
    row["rss_bytes"], row["rss_peak_bytes"] = interval.end(RSS), interval.peaks.get(RSS)


def _levels(interval: Interval, key: Key) -> tuple[int | None, int | None, int | None]:
    """The level at the start and at the end, and the peak. An accelerator held nothing before its use."""
    end = interval.end(key)
    is_new = key[0] not in ("cpu", PROCESS) and key not in interval.first and end is not None
    return 0 if is_new else interval.start(key), end, interval.peaks.get(key)


def _delta(interval: Interval, key: Key) -> int | None:
    start, end, _ = _levels(interval, key)
    return difference(end, start)
