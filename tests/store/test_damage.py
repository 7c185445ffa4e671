"""A damaged file costs only its own steps, and says so."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import memcallbacks
from memcallbacks.errors import FormatError, MemcallbacksWarning
from memcallbacks.store.notes import Oom
from tests.store.rows import steps_of, write_run

MIDDLE, JOURNAL = Path("run/rank0/steps/000000001.parquet"), Path("run/rank0/steps/000000003.jsonl")


@pytest.fixture(autouse=True)
def run_in_progress(in_own_folder, monkeypatch):
    """Steps 0-29 in three Parquet files, and 30-34 in a journal."""
    monkeypatch.setattr("memcallbacks.store.writer.ROWS_PER_PART", 10)
    _, writer = write_run(steps=35, close=False)
    yield
    writer.close("finished")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    column = pq.ParquetFile(path).metadata.row_group(0).column(0)
    data[column.data_page_offset + column.total_compressed_size - 2] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: pq.write_table(pa.table({"step": ["ten"]}), path),
    ],
    ids=["flipped", "deleted", "empty", "cut", "other types"],
)
def test_a_packed_file(damage):
    damage(MIDDLE)
    run = memcallbacks.load("run")
    with pytest.warns(MemcallbacksWarning, match=r"steps.* is damaged") as caught:
        assert steps_of(run) == [*range(10), *range(20, 35)]
        assert run.peak().peak_bytes == 1034
        assert run.epochs()["step_count"].tolist() == [25]
    assert len(caught) == 1


@pytest.mark.parametrize(
    "line",
    [
        b"\0\0\xff",
        b"[]",
        b"{}",
        b'{"step":31,"global_rank":0,"dev',
        b'{"step":31,"global_rank":0,"device":"cpu","peak_bytes":"1,031"}',
        b'{"step":31,"global_rank":0,"device":"cpu","peak_bytes":1.5}',
        b'{"step":31,"global_rank":0,"device":"cpu","peak_bytes":99999999999999999999}',
        b'{"step":31,"global_rank":0,"device":null}',
        b'{"step":31,"global_rank":0,"device":"cpu","time_s":NaN}',
    ],
)
def test_a_line_of_a_journal(line):
    lines = JOURNAL.read_bytes().split(b"\n")
    JOURNAL.write_bytes(b"\n".join([lines[0], line, *lines[2:]]))
    with pytest.warns(MemcallbacksWarning, match=r"000000003.jsonl is damaged \(line 2 "):
        assert steps_of(memcallbacks.load("run")) == [*range(31), 32, 33, 34]


def test_a_note_with_text_for_a_number():
    with open("run/rank0/notes.jsonl", "a") as notes:
        notes.write('{"kind":"oom","next_step":"35","requested_bytes":"1024"}\n')
    with pytest.warns(MemcallbacksWarning, match="notes.jsonl is damaged .*`int`, got `str`.*next_step"):
        assert memcallbacks.load("run").oom is None


def test_a_journal_that_ends_anywhere_gives_its_whole_lines_in_silence():
    whole = JOURNAL.read_bytes()

    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, len(whole)))
    def check(length):
        JOURNAL.write_bytes(whole[:length])
        assert steps_of(memcallbacks.load("run")) == list(range(30 + whole[:length].count(b"}")))

    check()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_text_files_that_an_editor_saved(encoding, newline):
    for path in (JOURNAL, Path("run/manifest.json")):
        path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))
    assert steps_of(memcallbacks.load("run")) == list(range(35))


def test_a_note_and_a_field_from_a_later_release_are_passed_over_and_copied():
    lines = '{"kind":"weather","rain":true}\n{"kind":"message","topic":"t","message":"hello","tone":"warm"}\n'
    with open("run/rank0/notes.jsonl", "a") as notes:
        notes.write(lines)
    run = memcallbacks.load("run")
    assert "Note: hello" in run.summary()
    assert lines in (run.save("copy") / "rank0/notes.jsonl").read_text()


def test_a_path_that_is_not_unicode_survives_in_a_note():
    _, writer = write_run("other", close=False)
    writer.note(Oom(source="caf\udce9.py:3", next_step=5))
    writer.close("failed")
    assert memcallbacks.load("other").oom.source == "caf\udce9.py:3"


def test_whole_numbers_that_pandas_wrote_with_a_point():
    JOURNAL.write_text(JOURNAL.read_text().replace(":1034", ":1034.0"))
    assert memcallbacks.load("run").peak().peak_bytes == 1034


def test_a_journal_that_outlived_its_packing_counts_once():
    MIDDLE.with_suffix(".jsonl").write_bytes(JOURNAL.read_bytes())
    assert steps_of(memcallbacks.load("run")) == list(range(35))


def test_columns_that_a_file_lacks_are_null_and_extra_ones_are_ignored():
    pq.write_table(pq.read_table(MIDDLE).drop_columns("duration_s").append_column("new", [[1] * 10]), MIDDLE)
    assert memcallbacks.load("run").steps()["duration_s"].isna().sum() == 10


def test_a_newer_format_is_refused_by_name():
    Path("run/manifest.json").write_text(json.dumps({"format": "memcallbacks-run", "version": 2}))
    with pytest.raises(FormatError, match=r"format version 2.*reads version 1\. Upgrade"):
        memcallbacks.load("run")


def test_the_fix_for_a_damaged_manifest_works():
    manifest = Path("run/manifest.json")
    manifest.write_text('{"format": "memc')
    with pytest.raises(FormatError, match=r"manifest\.json cannot be read") as caught:
        memcallbacks.load("run")
    manifest.write_text(str(caught.value).partition("or put ")[2].removesuffix(" in it."))
    assert steps_of(memcallbacks.load("run")) == list(range(35))


def test_what_is_not_a_run():
    Path("web").mkdir()
    for place, message in (
        ("nowhere", "does not exist"),
        ("web", "holds no run"),
        ("nosuch://x", "protocol"),
    ):
        with pytest.raises(ValueError, match=message):
            memcallbacks.load(place)
    Path("web/manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(FormatError, match="not the manifest of a memcallbacks run"):
        memcallbacks.load("web")
