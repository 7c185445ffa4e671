"""docs/format.md is true."""

import re

import pytest
import torch

import memcallbacks
from memcallbacks.store.schema import SCHEMAS
from tests.support import ROOT

PAGE = (ROOT / "docs/format.md").read_text()


def documented(heading):
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    rows = "".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    return set(re.findall(r"`(\w+)`", rows))


@pytest.mark.parametrize("table", SCHEMAS)
def test_every_column_is_documented(table):
    shared = documented("In several tables") | ({"phase", "op", "source"} if table == "storages" else set())
    assert documented("epochs" if table == "fits" else table) == set(SCHEMAS[table].names) - shared


def test_duckdb_reads_a_run_as_documented():
    duckdb = pytest.importorskip("duckdb")
    with memcallbacks.MemoryTracker(dirpath="memory", trace="none") as tracker:
        for size in (1000, 9000, 2000):
            with tracker.step():
                torch.empty(size, dtype=torch.uint8)
    start = tracker.results.steps()["start_bytes"][1]
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope := {})
    assert scope["peaks"].to_numpy().tolist() == [[0, "cpu", start + 9000, 1]]

    with tracker, tracker.step():
        pass
    with tracker:
        with tracker.step():
            pass
        database = duckdb.connect().execute(re.search(r"```sql\n(.*?)```", PAGE, re.DOTALL)[1])
        assert database.sql("FROM steps ORDER BY step").df()["step"].tolist() == [0, 1, 2, 3, 4]
