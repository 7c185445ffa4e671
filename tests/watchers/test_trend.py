"""The verdict on a list whose length is given for each step."""

from collections import Counter

import pytest

from memcallbacks.watchers.leaks.trend import Point, Trend, WalkTime
from memcallbacks.watchers.leaks.walk import VariableSize
from tests.support import MIB


def judged(lengths, item_bytes=MIB, allocates=True, **facts):
    trend = None
    for step, length in enumerate(lengths):
        size = length * item_bytes
        time = WalkTime(
            step, 0, Counter(train=step + 1), Counter(train=1), size * allocates, 0, frozenset({"cpu"})
        )
        held = VariableSize(
            "kept", "", "container", length, tensors=length, tensor_bytes=size, device="cpu", **facts
        )
        if trend is None:
            trend = Trend(Point(time, held), is_new=False)
        else:
            trend.follow(Point(time, held))
    return trend.growth


def test_steady_growth_is_a_leak_with_its_rate_and_its_start():
    growth = judged(range(1, 11))
    assert (growth.verdict, growth.tensor_bytes, growth.tensor_bytes_per_step) == ("leak", 10 * MIB, MIB)
    assert growth.first_step == 0


@pytest.mark.parametrize(
    ("lengths", "options", "verdict"),
    [
        ([1, 2, 3], {}, None),
        (range(1, 11), {"item_bytes": 4}, None),
        (range(1, 11), {"allocates": False}, None),
        (range(1, 11), {"is_bounded": True}, "bounded"),
        ([*range(1, 11), *[10] * 5], {}, "bounded"),
        ([*range(1, 11), *range(1, 11)], {}, "accumulation"),
        ([*range(1, 7), *range(1, 21)], {}, "leak"),
    ],
    ids=["too short", "scalars", "borrowed", "a deque", "stalled", "cleared", "cleared only once"],
)
def test_other_histories(lengths, options, verdict):
    assert getattr(judged(lengths, **options), "verdict", None) == verdict
