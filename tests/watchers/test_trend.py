"""The verdict on a list whose length is given for each step."""

import pytest

from memcallbacks.watchers.leaks.clock import Clock
from memcallbacks.watchers.leaks.rhythm import Point
from memcallbacks.watchers.leaks.trend import Trend
from memcallbacks.watchers.leaks.walk import VariableSize
from tests.support import MIB


def judged(lengths, item_bytes=MIB, allocates=True, **facts):
    trend, clock = None, Clock()
    for step, length in enumerate(lengths):
        size = length * item_bytes
        row = {"step": step, "epoch": 0, "stage": "train", "device": "cpu", "rss_bytes": 0}
        clock.tick(row)
        time = clock.now([row | {"allocated_bytes": size * allocates}], after_pass=False)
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
