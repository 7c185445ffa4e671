"""Runs on S3, through s3fs and a server of moto's on this machine that counts its requests."""

import logging
import os
import tempfile
import uuid
from threading import Thread

import fsspec
import pytest

import memcallbacks
from memcallbacks.errors import FormatError, MemcallbacksWarning, UsageError
from memcallbacks.store.directory import RunDirectory
from memcallbacks.store.notes import Opened
from tests.importers import samples
from tests.reports import runs
from tests.store.rows import begin, step_row, steps_of, write_run
from tests.support import MIB

pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")
serving = pytest.importorskip("werkzeug.serving")

REQUESTS = []


@pytest.fixture(scope="module")
def s3():
    moto = moto_server.create_backend_app("s3")

    def counted(request, respond):
        REQUESTS.append(f"{request['REQUEST_METHOD']} {request['REQUEST_URI']}")
        return moto(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = serving.make_server("127.0.0.1", 0, counted, threaded=True)
    Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setitem(fsspec.config.conf, "s3", {"key": "key", "secret": "secret", "endpoint_url": endpoint})
        yield fsspec.filesystem("s3")
    server.shutdown()


@pytest.fixture
def bucket(s3, in_own_folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def requests_of(work):
    REQUESTS.clear()
    work()
    return list(REQUESTS)


def test_a_mistyped_bucket_is_not_made(s3, bucket):
    with pytest.warns(MemcallbacksWarning, match="cannot write to s3://typo/run .*bucket does not exist"):
        directory, _ = write_run("s3://typo/run")
    with pytest.raises(UsageError, match=r"cannot be written .*bucket does not exist"):
        memcallbacks.load(directory.folder).save("s3://typo/copy")
    with pytest.raises(FormatError, match="does not exist"):
        memcallbacks.load("s3://typo/run")
    assert "typo" not in s3.ls("", refresh=True)


@pytest.mark.parametrize(("wanted", "stem"), [(None, "memory_logs/version_"), ("run", "run_")])
def test_earlier_runs_cost_no_requests(s3, bucket, wanted, stem):
    def start():
        directory = RunDirectory()
        directory.open(wanted and f"{bucket}/{wanted}", bucket, str, 0, Opened()).close("finished")
        folders.append(directory.folder)

    folders = []
    start()
    after_one = requests_of(start)
    s3.pipe({f"{bucket}/{stem}{number}/manifest.json": b"{}" for number in range(2, 20)})
    assert len(requests_of(start)) == len(after_one)
    assert folders[1:] == [f"{bucket}/{stem}1", f"{bucket}/{stem}20"]


def test_a_summary_lists_each_rank_once_and_reads_no_file_twice(bucket):
    local = memcallbacks.load(runs.write_run(ranks=2))
    remote = memcallbacks.load(local.save(f"{bucket}/run"))
    requests = requests_of(remote.summary)
    assert len(set(requests)) == len(requests)
    assert sum("list-type" in each for each in requests) == 1 + 2
    assert remote.summary().splitlines()[:-1] == local.summary().splitlines()[:-1]


def test_after_a_crash_each_other_rank_costs_a_listing_and_a_read(bucket):
    def resume(ranks):
        agreed, place = {}, f"{bucket}/of{ranks}"
        for rank in range(ranks):
            crashed = RunDirectory()
            writer = begin(crashed, place, rank, ranks, lambda own: agreed.setdefault("start", own))
            writer.append("steps", [step_row(step, rank) for step in range(2 + rank)])
            writer.close("failed")
        resumed = RunDirectory()
        resumed.resume(crashed.state())
        requests = requests_of(lambda: begin(resumed, place, 0, ranks).close("finished"))
        assert (resumed.folder, resumed.next_step) == (place, 1 + ranks)
        return len(requests)

    assert resume(4) - resume(2) == 2 * 2


def test_each_question_sees_the_latest_upload(bucket):
    _, writer = write_run(f"{bucket}/run", steps=2, close=False)
    run = memcallbacks.load(f"{bucket}/run")
    assert steps_of(run) == []
    writer.end_epoch()
    assert (steps_of(run), run.status) == ([0, 1], {0: "running"})
    writer.close("finished")
    assert (steps_of(run), run.status) == ([0, 1], {0: "finished"})


def test_a_trace_in_a_bucket(s3, bucket):
    s3.put_file(str(samples.load_trace(samples.trace()).path), f"{bucket}/logs/host_1.2.pt.trace.json")
    for place in ("logs", "logs/host_1.2.pt.trace.json"):
        assert memcallbacks.load(f"{bucket}/{place}").peak().peak_bytes == 16 * MIB
