"""The shapes in which a level keeps rising: a slope, or stairs that come every few steps or epochs."""

from typing import NamedTuple

import numpy as np

from memcallbacks.units import MIB

_BLOCKS, _FEWEST_STEPS = 6, 18
_FEWEST_STAIRS = 3
EVEN_SHARE = 1 / 3  # of the mean rise, which each block must have: growth that dies away is no leak


class Rise(NamedTuple):
    """A steady climb of a level."""

    start: int  # the index of the last value before it
    size: float


class Climb(NamedTuple):
    """A rise by `gain` in every `period` steps or epochs."""

    first: int  # the index of the step in which, or after which, it began
    size: float
    gain: float
    period: float = 1
    unit: str = "step"


def rise_of(levels: np.ndarray, least: float) -> Rise | None:
    """The rise of at least `least` that the levels end with, if their floor climbs evenly to a new height."""
    length = len(levels)
    while length >= _FEWEST_STEPS:
        floors = np.array([block.min() for block in np.array_split(levels[-length:], _BLOCKS)])
        rises, size = np.diff(floors), floors[-1] - floors[0]
        if size >= least and rises.min() >= EVEN_SHARE * rises.mean():
            # It began somewhere after the start of the longer stretch that was tried last.
            start = len(levels) - 1 - int(levels[-length * 3 // 2 :][::-1].argmin())
            # The last tooth of a saw rises too, but no higher than the teeth before it.
            is_new = not start or floors[-1] > np.quantile(levels[:start], 0.9) + size / 4
            return Rise(start, levels[-3:].min() - levels[start]) if is_new else None
        length = length * 2 // 3
    return None


def climb_of(levels: np.ndarray, times: np.ndarray, epochs: np.ndarray, warm_up: int) -> Climb | None:
    """The climb of a MiB or more that some steps' levels end with. The first `warm_up` are not judged."""
    starts = np.flatnonzero(np.diff(epochs, prepend=-1) != 0)
    if climb := _between_epochs(levels, epochs, starts):
        return climb
    climb = _stairs(levels[warm_up:], times[warm_up:])
    if not climb or climb.period < 2:
        return _slope(levels, times, warm_up)
    climb = climb._replace(first=climb.first + warm_up)
    period = climb.period / np.median(np.diff(times[starts])) if len(starts) > 1 else 0.5
    return climb._replace(period=period, unit="epoch") if period % 1 == 0 else climb


def _slope(levels: np.ndarray, times: np.ndarray, warm_up: int) -> Climb | None:
    if (rise := rise_of(levels[warm_up:], MIB)) is None:
        return None
    start = rise.start + warm_up
    end = len(levels) - 1
    if levels[end] - levels[start] > 1.5 * rise.size:  # the last batch was a large one
        end -= int(levels[-3:][::-1].argmin())
    size = levels[end] - levels[start]
    gain = size / (times[end] - times[start])
    if rise.start == 0 and (np.diff(levels[: start + 1]) >= gain / 2).all():  # so it did in the warm-up
        return Climb(0, size + gain * (start + 1), gain)
    return Climb(start + 1, size, gain)


def _between_epochs(levels: np.ndarray, epochs: np.ndarray, starts: np.ndarray) -> Climb | None:
    climb = _stairs(np.minimum.reduceat(levels, starts), epochs[starts])
    if climb is None:
        return None
    inside = [each for each in np.split(levels, starts[1:][-64:])[-64:] if len(each) > 1]
    inside = inside[-(len(starts) - climb.first) :]
    drifts = [each[len(each) // 2 :].min() - each[: len(each) // 2].min() for each in inside]
    if drifts and np.median(drifts) >= climb.gain / climb.period / 4:
        return None
    return climb._replace(first=int(starts[climb.first]) - 1, unit="epoch")


def _stairs(floors: np.ndarray, times: np.ndarray) -> Climb | None:
    """The like stairs that a level takes at even times, up to its end."""
    lasting = np.minimum.accumulate(floors[::-1])[::-1]
    rises = np.diff(lasting, prepend=lasting[:1])
    if len(rises) <= _FEWEST_STAIRS:
        return None
    at = np.flatnonzero(rises > np.sort(rises)[-_FEWEST_STAIRS] / 2)
    if len(at) < _FEWEST_STAIRS:
        return None
    gain, period = float(np.median(rises[at])), float(np.median(np.diff(times[at])))
    # What is much larger, or came before the rhythm, has another cause.
    at = at[rises[at] < 2 * gain]
    is_off = np.abs(np.diff(times[at]) - period) > period / 4
    at = at[np.flatnonzero(is_off)[-1] + 1 :] if is_off.any() else at
    if len(at) < _FEWEST_STAIRS or times[-1] - times[at[-1]] > 1.25 * period:
        return None
    size = float(rises[at].sum())
    # The lowest of the random values that are yet to come rises too, and so does a saw's last tooth.
    is_floor = np.quantile((floors - lasting)[at[0] - 1 :], 0.25) < gain / 4
    is_new = lasting[-1] > np.quantile(floors[: at[0]], 0.9) + size / 2
    return Climb(int(at[0]), size, gain, period) if is_floor and is_new and size >= MIB else None
