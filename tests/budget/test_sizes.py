"""Which batches a plan for another one suits."""

import math
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
from torch import ones, zeros

from memcallbacks.budget.sizes import growth, size_of


def detection(*sides):
    return [zeros(3, *side) for side in sides], [{"boxes": zeros(2, 4)} for _ in sides]


@pytest.mark.parametrize(
    ("batch", "planned", "expected"),
    [
        (zeros(2, 8), zeros(4, 8), 1),
        (zeros(4, 16), zeros(4, 8), 4),
        (zeros(2, 16), zeros(4, 8), 4),  # as many tokens, but attention is twice as large
        ((zeros(4), zeros(8)), (zeros(8), zeros(4)), 4),
        (UserDict(x=zeros(6)), UserDict(x=zeros(2)), 9),
        (SimpleNamespace(x=np.zeros(6)), SimpleNamespace(x=np.zeros(2)), 9),
        (detection((4, 2), (2, 4)), detection((2, 4), (4, 2)), 1),
        (detection((4, 4), (4, 4)), detection((4, 2), (2, 4)), 4),
        ({"x": zeros(4), "image": zeros(4)}, {"x": zeros(4)}, math.inf),
        ({"x": zeros(4), "name": "a long name"}, {"x": zeros(4), "image": zeros(4)}, 1),
        ({"attention_mask": zeros(4)}, {"attention_mask": ones(4)}, math.inf),
        ({"attention_mask": ones(4)}, {"attention_mask": zeros(4)}, 1),
    ],
)
def test_growth(batch, planned, expected):
    assert growth(size_of(batch), size_of(planned)) == expected
