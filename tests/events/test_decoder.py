"""The decoder on events that are made by hand."""

import pytest

from memcallbacks.events.decoder import decode
from memcallbacks.events.functions import phase_of
from memcallbacks.events.user_code import is_users
from tests.reports.runs import BASE, LEVELS_AFTER_OPS, step_events
from tests.support import MIB


def test_each_op_has_its_place_its_bytes_and_its_levels():
    ops = decode(step_events({"cpu": BASE})).ops
    assert [(op.label, op.alloc_bytes / MIB, op.workspace_bytes / MIB) for op in ops] == [
        ("encoder.forward.linear_1", 4, 3),
        ("encoder.forward.relu_1", 2, 0),
        ("encoder.backward.mm_1", 6, 1),
        ("encoder.backward.free_1", 0, 0),
        ("optimizer.add__1", 0, 0),
    ]
    assert [op.allocated_bytes / MIB for op in ops] == LEVELS_AFTER_OPS


def test_each_block_has_its_category_and_its_life():
    storages = decode(step_events({"cpu": BASE})).storages
    assert [(row.category, row.size_bytes / MIB, row.born_op, row.freed_op) for row in storages] == [
        ("activation", 4, 0, 3),
        ("workspace", 3, 0, 0),
        ("activation", 2, 1, 3),
        ("temporary", 6, 2, 3),
        ("workspace", 1, 2, 2),
        ("parameter", 10, None, None),
    ]


@pytest.mark.parametrize("folder", ["planning/recompute", "recompute"], ids=["now", "in 0.1.0"])
def test_a_plans_replay_is_recomputation(folder):
    assert phase_of(f"memcallbacks/{folder}/op_spans.py", "replay") == "recompute"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/a/project/train.py", True),
        ("C:\\project\\train.py", True),
        ("<ipython-input-3-abc>", True),
        ("torch/nn/modules/linear.py", False),
        ("/opt/env/site-packages/anything/model.py", False),
        ("/usr/lib/python3.11/runpy.py", False),
        ("<frozen importlib._bootstrap>", False),
        ("CUDACachingAllocator.cpp", False),
        (decode.__code__.co_filename, False),
    ],
    ids=range(9),
)
def test_the_users_files_are_told_from_libraries(path, expected):
    assert is_users(path) == expected
