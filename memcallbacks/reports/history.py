"""One device's memory over the whole run, as the plot and the page show it."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd

from memcallbacks.reports.curves import floats, thinned
from memcallbacks.store.run_data import Filter, RunData

_LEVELS = ("peak_bytes", "allocated_bytes", "reserved_bytes", "rss_bytes")
_COLUMNS = ("step", "device", "stage", "fit", "epoch", "traced", "duration_s", *_LEVELS)

Curve = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class History:
    """One rank's steps on one device."""

    global_rank: int
    device: str
    steps: pd.DataFrame

    def curves(self, most: int) -> dict[str, Curve]:
        """The steps and the values of each column that is known, thinned to `most` points each.

        Thinning leaves only the extremes of step time, so it then gets a `median_s` that shows its trend.
        """
        curves = {name: curve(self.steps, name, most) for name in _LEVELS}
        timed = self._timed()[["step", "duration_s"]].dropna()
        curves["duration_s"] = curve(timed, "duration_s", most)
        if len(timed) > most:
            medians = timed.groupby(np.arange(len(timed)) * min(most // 4, 200) // len(timed)).median()
            curves["median_s"] = medians["step"].to_numpy(np.int64), floats(medians["duration_s"])
        if self.device == "cpu":  # which has no cache
            del curves["reserved_bytes"]
        return {name: found for name, found in curves.items() if len(found[0])}

    def _timed(self) -> pd.DataFrame:
        """The steps whose times compare: untraced training steps, if there are some."""
        steps = self.steps
        for wanted in (steps["stage"] == "train", ~steps["traced"]):
            if (wanted := wanted.loc[steps.index].fillna(False)).sum() > 1:
                steps = steps[wanted]
        return steps

    def epoch_starts(self, most: int) -> list[tuple[int, int]]:
        """The first step and the number of each epoch, or of evenly spaced ones."""
        firsts = self.steps.dropna(subset="epoch").drop_duplicates(["fit", "epoch"])
        if len(firsts) < 2:
            return []
        strides = (digit * 10**power for power in count() for digit in (1, 2, 5))
        firsts = firsts.iloc[:: next(stride for stride in strides if len(firsts) <= stride * most)]
        return list(zip(firsts["step"].tolist(), firsts["epoch"].tolist(), strict=True))

    def marks(self, findings: pd.DataFrame) -> pd.DataFrame:
        """The errors, warnings and spikes that point to one of these steps."""
        here = (findings["global_rank"] == self.global_rank).fillna(True)
        here &= (findings["device"] == self.device).fillna(False) | findings["device"].isna()
        is_event = (findings["severity"] != "info") | (findings["kind"] == "spike")
        return findings[here & findings["step"].notna() & is_event]


def curve(steps: pd.DataFrame, column: str, most: int) -> Curve:
    known = steps[["step", column]].dropna()
    values = floats(known[column])
    kept = thinned(most, values)
    return known["step"].to_numpy(np.int64)[kept], values[kept]


def histories(run: RunData, rank: int) -> list[History]:
    steps = run.frame("steps", Filter(rank), _COLUMNS)
    return [History(rank, str(device), rows) for device, rows in steps.groupby("device")]
