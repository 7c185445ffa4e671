"""Weighs the evidence on an out-of-memory error: its cause, and which parts of the memory matter."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from memcallbacks.diagnosis.peaks.batches import LargeBatch
from memcallbacks.events.callers import Caller
from memcallbacks.store.notes import Oom
from memcallbacks.units import MIB, format_bytes

_LARGE_SHARE = 0.2  # of what was alive and what was asked for: a smaller part gets no advice
_LEAST_SHARE = 0.05  # of the capacity, likewise
_ROOM_TO_SPARE = 0.15  # of the reserved memory, for the rest of a step whose need is unknown
_LARGER_BATCH = 1.5  # times the median
# The categories that share their advice.
_PARTS = {"parameter": "weights", "gradient": "weights", "activation": "batch", "input": "batch"}
_VERDICTS = {
    "fragmentation": "Fragmentation is at fault: the allocator holds enough free memory, but in pieces.",
    "outside": "Memory outside torch's allocator is at fault: other processes, or the driver's libraries.",
    "use": "Real use is at fault, not fragmentation.",
}


@dataclass(frozen=True)
class Evidence:
    """What follows from the note on an error."""

    error: Oom

    def size(self, category: str) -> int:
        return sum(size for name, size in self.error.breakdown.items() if name == category)

    @property
    def need(self) -> int:
        """What was alive and what was asked for."""
        alive = max(self.error.allocated_bytes or 0, sum(self.error.breakdown.values()))
        return max(alive + (self.error.requested_bytes or 0), self.error.moved_bytes or 0)

    def is_large(self, size: int) -> bool:
        return size > max(_LARGE_SHARE * self.need, _LEAST_SHARE * (self.error.capacity_bytes or 0))

    @property
    def cached(self) -> int:
        error = self.error
        return 0 if error.device == "cpu" else (error.reserved_bytes or 0) - (error.allocated_bytes or 0)

    @property
    def has_pieces(self) -> bool:
        """Whether the cache's free blocks add up to the request. A full device always has a few."""
        least = max(self.error.requested_bytes or 0, 0.05 * (self.error.reserved_bytes or 0))
        return 0 < least <= self.cached and not self.state_is_too_large

    @property
    def state_is_too_large(self) -> bool:
        """Whether training would not fit even with no activations."""
        state, capacity = self.error.state_bytes, self.error.capacity_bytes
        return bool(state and capacity and state > capacity and self.error.moved_bytes is None)

    @property
    def has_gathered(self) -> bool:
        return self.is_large(self.error.gathered_bytes or 0)

    @property
    def _outlier(self) -> LargeBatch | None:
        shape, median = self.error.batch_shape, self.error.median_batch_shape
        batch = LargeBatch(shape, median) if shape and median else None
        return batch if batch and batch.ratio >= _LARGER_BATCH else None

    @property
    def large_batch(self) -> LargeBatch | None:
        """The failed step's batch, if it is far above the median and its work fills the memory."""
        return self._outlier if "batch" in self.parts else None

    @property
    def working_bytes(self) -> int:
        """The request, and what its code may have made before. A request of unknown size counts as large."""
        return (self.error.requested_bytes or self.need) + self.size("temporary") + self.size("activation")

    @property
    def is_aside(self) -> bool:
        """Whether it is code beside the model that ran out, in work that is no usual part of a step."""
        error = self.error
        if error.callback:  # it may come amid a training step's activations, and only add the last straw
            is_amid = error.stage == "train" and not error.module and self.is_large(self.size("activation"))
            return not is_amid or self._is_unusual
        if error.module is not None or error.phase in ("backward", "optimizer"):
            return False
        is_users = error.step is None and error.function and not Caller(error.function).is_librarys
        return bool(is_users) or self._is_unusual

    @property
    def _is_unusual(self) -> bool:
        usual = None if self._outlier else self.error.expected_peak_bytes
        return bool(self.error.requested_bytes and usual and self.working_bytes > 2 * usual)

    @property
    def is_models(self) -> bool:
        return self.error.phase in ("forward", "backward", "recompute") and not self.is_aside

    @property
    def parts(self) -> list[str]:
        """The parts that are worth advice, of "weights", "optimizer", "update", "batch", "other"."""
        error, requested = self.error, self.error.requested_bytes or 0
        if self.state_is_too_large:
            state = (error.state_bytes or 0) - self.size("parameter")
            return ["weights", "optimizer"] if state > 1.5 * (error.trained_bytes or 0) else ["weights"]
        sizes, working = Counter[str](), "batch" if self.is_models else "aside"
        for category, size in error.breakdown.items():
            sizes[working if category == "temporary" else _PARTS.get(category, category)] += size
        weights = (each["size_bytes"] for each in error.tensors if each.get("category") == "parameter")
        is_gradient = error.phase == "backward" and any(0 <= requested - size < 2 * MIB for size in weights)
        sizes["weights" if is_gradient else working] += requested
        sizes["weights"] = max(sizes["weights"], error.moved_bytes or 0)

        is_step = error.step is not None and error.phase != "optimizer" and not self.is_aside
        advised = {"weights", "optimizer", "other"}
        if (is_step or self.is_models) and not self.has_gathered:
            advised.add("batch")
        large = [name for name, size in sizes.most_common() if name in advised and self.is_large(size)][:2]
        if error.phase != "optimizer":
            return large
        # With no temporaries it ran out as it made its state, and they come next.
        return ["update", *large] if self.size("temporary") >= requested / 2 else [*large, "update"]

    @property
    def cause(self) -> str:
        error = self.error
        requested, allocated, reserved = error.requested_bytes, error.allocated_bytes, error.reserved_bytes
        free, capacity = error.free_bytes, error.capacity_bytes
        if error.stated_cause == "request" or (requested and capacity and requested > capacity):
            return "request"
        if error.stated_cause == "outside":  # unless tensors left the library no room
            return "use" if allocated and capacity and allocated > 0.75 * capacity else "outside"
        if error.device == "cpu" or requested is None or allocated is None or reserved is None:
            return "use"
        # The request is seldom a step's last, so there must be room for the rest too.
        expected = error.expected_peak_bytes or allocated + requested + _ROOM_TO_SPARE * reserved
        if self.has_pieces and max(expected, allocated + requested) <= reserved + (free or 0):
            return "fragmentation"
        # A full device always has a context: only a large share is at fault.
        if capacity and free is not None and capacity - free - reserved >= max(requested, 0.25 * capacity):
            return "outside"
        return "use"

    @property
    def step_change_could_help(self) -> bool:
        """Whether a training step's own work ran out, so that a change to that step could avoid the error."""
        error = self.error
        if error.stage != "train" or error.is_pinned or error.moved_bytes is not None or self.is_aside:
            return False
        return self.cause in ("use", "request") and any(part != "other" for part in self.parts)

    def is_eased_at(self, peak: int) -> bool:
        """Whether a change with this peak is worth advice, if a request or the state could never fit."""
        if self.cause == "request":
            return peak <= (self.error.capacity_bytes or 0)
        return not self.state_is_too_large or peak < (1 + _LEAST_SHARE) * (self.error.state_bytes or 0)

    def verdict(self) -> Iterator[str]:
        """The cause in words, and the evidence for it."""
        error, is_host = self.error, self.error.device == "cpu"
        if self.cause == "request":
            whole = f"the {'host' if is_host else 'device'} could ever grant"
            yield f"This one request is larger than {'the process may use' if error.is_capped else whole}."
        elif error.is_pinned:
            yield "The host's pinned memory ran out, not the device's memory."
        elif self.cause != "use" or not (is_host or error.reserved_bytes is None):
            yield _VERDICTS[self.cause]
        if error.is_capped:
            limit = "ulimit -v" if is_host else "set_per_process_memory_fraction"
            yield f"The capacity is what `{limit}` allows."
        if self.state_is_too_large:
            size = format_bytes(error.state_bytes)
            yield f"The weights, their gradients and the optimizer's state need {size}."
        elif batch := self.large_batch:
            yield from (f"One batch is at fault: {batch.size}.", batch.shapes)
        elif self.has_gathered:
            size = format_bytes(error.gathered_bytes)
            yield f"An accumulation of {size} has built up since the evaluation began."
