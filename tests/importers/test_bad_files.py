"""A file either opens or gets a `FormatError` that names the cause."""

import copy
import gzip
import json
import os
import pickle
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from memcallbacks.errors import FormatError
from memcallbacks.importers import files
from tests.importers import samples
from tests.support import MIB

TRACE, SNAPSHOT = json.dumps(samples.trace()).encode(), pickle.dumps(samples.snapshot())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def without_memory():
    return json.dumps({"traceEvents": [samples.span("aten::mm", 1, 1)]}).encode()


def repeated_entries():
    entries = samples.snapshot()["device_traces"][1] * 1000
    return pickle.dumps({"segments": [], "device_traces": [entries] * 100})


BAD = {
    "empty": (b"", "is empty"),
    "text": (b"step,loss\n0,1.5\n", "neither JSON in UTF-8 nor"),
    "other json": (b'{"name": "x"}', "not a profiler trace"),
    "json list": (b"[1, 2]", "not a profiler trace"),
    "no memory": (without_memory(), "profile_memory=True"),
    "broken json": (TRACE.replace(b",", b";", 1), "not valid JSON"),
    "cut gzip": (gzip.compress(TRACE)[:-20], "truncated"),
    "damaged gzip": (gzip.compress(TRACE)[:-8] + bytes(8), "damaged gzip"),
    "cut zstd": (samples.zstd(TRACE)[:-20], "truncated"),
    "damaged zstd": (samples.zstd(TRACE)[:4] + b"\xff" * 20, "damaged zstd"),
    "deep json": (b"[" * 10**6, "nested past Python's recursion limit"),
    "utf-16": (TRACE.decode().encode("utf-16"), "JSON in UTF-8"),
    "utf-16 with no mark": (TRACE.decode().encode("utf-16-le"), "JSON in UTF-8"),
    "size as text": (TRACE.replace(b": 4194304,", b': "big",', 1), "a block's size is 'big'"),
    "missing field": (TRACE.replace(b'"Bytes"', b'"B"'), "'Bytes' is missing"),
    "other pickle": (pickle.dumps({"epoch": 3}), "not an allocator snapshot"),
    "deep tuples": (b"\x80\x04})" + b"\x85" * 10**6 + b"Ns.", "TUPLE1"),
    "huge memo": (b"\x80\x02Nr\xff\xff\xff\x7f.", "LONG_BINPUT"),
    "repeats": (repeated_entries(), "over and over"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_the_error_names_the_file_and_the_cause(data, cause):
    with pytest.raises(FormatError, match=f"sample .*{cause}"):
        samples.load(data)


@pytest.mark.parametrize("data", [TRACE, SNAPSHOT], ids=["trace", "snapshot"])
def test_a_file_cut_anywhere_is_called_truncated(data):
    for length in range(1, len(data), 7):
        with pytest.raises(FormatError, match="is truncated"):
            samples.load(data[:length])


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_that_would_run_code_is_refused(protocol):
    with pytest.raises(FormatError, match="mkdir"):
        samples.load(pickle.dumps(MakesAFolder(), protocol))
    assert not Path("ran").exists()


@pytest.mark.parametrize("pack", [gzip.compress, samples.zstd])
def test_a_bomb_is_refused_before_its_end(pack):
    with pytest.raises(FormatError, match="more than 200 times"):
        samples.load(pack(b" " * MIB) * 10_000 + b"never reached")


@pytest.mark.parametrize("pack", [bytes, gzip.compress, samples.zstd])
def test_a_file_past_the_size_limit_is_refused(monkeypatch, pack):
    monkeypatch.setattr(files, "MAX_BYTES", len(TRACE) - 1)
    with pytest.raises(FormatError, match="size limit"):
        samples.load(pack(TRACE))


def test_brackets_in_strings_are_no_nesting():
    document = {**samples.trace(), "traceName": '\\"' + "[" * 1000 + "\\"}
    assert samples.load_trace(document).peak().peak_bytes == 16 * MIB


def opens_or_is_refused(data):
    with suppress(FormatError):
        run = samples.load(data)
        steps = run.steps()
        assert (steps["peak_bytes"] >= steps["allocated_bytes"]).all() and (steps["start_bytes"] >= 0).all()
        assert (run.ops()["allocated_bytes"] >= 0).all()
        assert str(run.peak()).startswith("Peak")
        assert run.tensors()["size_bytes"].ge(0).all()


def fields_of(value):
    """Every container and key in a document."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from fields_of(value[key])


VALUES = st.one_of(
    st.sampled_from(
        [None, True, [], {}, [[]], "", "alloc", "aten::mm", "ProfilerStep#x", "\ud800", 2**70, -1, 0]
    ),
    st.integers(-(2**64), 2**64),
    st.floats(),
    st.text(max_size=4),
)
fuzz = settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize(
    ("document", "write"),
    [(samples.trace(), lambda document: json.dumps(document).encode()), (samples.snapshot(), pickle.dumps)],
    ids=["trace", "snapshot"],
)
@fuzz
@given(changes=st.lists(st.tuples(st.integers(0, 999), st.booleans(), VALUES), min_size=1, max_size=3))
def test_fuzzed_fields(document, write, changes):
    document = copy.deepcopy(document)
    for position, remove, value in changes:
        if fields := list(fields_of(document)):
            container, key = fields[position % len(fields)]
            if remove:
                del container[key]
            else:
                container[key] = copy.deepcopy(value)
    opens_or_is_refused(write(document))


@pytest.mark.parametrize("data", [TRACE, SNAPSHOT], ids=["trace", "snapshot"])
@fuzz
@given(position=st.integers(0, 9999), removed=st.integers(0, 4), added=st.binary(max_size=4))
def test_fuzzed_bytes(data, position, removed, added):
    position %= len(data)
    opens_or_is_refused(data[:position] + added + data[position + removed :])
