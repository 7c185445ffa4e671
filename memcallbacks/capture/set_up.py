"""Measures a script from its import of torch until its first fit, when it has no run to write to yet."""

from contextlib import suppress

from memcallbacks.capture import engines
from memcallbacks.capture.readings import Interval, Reading, Sample
from memcallbacks.capture.sampler import Sampler
from memcallbacks.capture.tensors.models import TrackedModels
from memcallbacks.options import Options


class SetUp:
    """The peaks of that time. After a fault there are none, and the fit will meet it again and say so."""

    def __init__(self) -> None:
        self._whole = Interval({})
        self._sampler: Sampler | None = None
        with suppress(Exception):
            # The profiler would keep every event of what may be hours, so it is left out.
            engine = engines.choose("auto")[0]
            options = Options(devices=None if engine == "native" else [], reset_peaks=False)
            nothing = TrackedModels([], [])
            self._sampler = Sampler(options, engine, nothing, self._absorb, lambda *_: None, lambda: None)
            self._read()  # it counts what is there
            self._whole = Interval({})

    def _absorb(self, sample: Sample) -> None:
        self._whole.absorb(sample, 0)

    def _read(self) -> None:
        with suppress(Exception):
            if self._sampler:
                with self._sampler.between_recordings():
                    pass

    def has_seen_tensors(self) -> bool:
        self._read()
        return any(peak for (_, quantity), peak in self._whole.peaks.items() if quantity == "allocated")

    def end(self) -> Sample:
        """One sample that has the peaks of the whole time."""
        self._read()
        if self._sampler:
            self._sampler.close()
        whole = self._whole
        return {
            key: Reading(None, peak, whole.is_exact(key), whole.sites[key])
            for key, peak in whole.peaks.items()
        }
