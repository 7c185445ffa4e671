import gzip
import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import memcallbacks
from tests.importers import samples
from tests.support import MIB, run_python


def test_a_gpu_trace_with_backward_on_its_own_thread_inside_a_closure():
    run = samples.load_trace(samples.trace())
    ops = run.ops()
    assert list(zip(ops["phase"], ops["op"], ops["allocated_bytes"] // MIB, strict=True)) == [
        ("forward", "aten::linear", 14),
        ("backward", "aten::mm", 16),
        ("backward", "(free)", 12),
        ("optimizer", "aten::sqrt", 15),
        ("optimizer", "(free)", 12),
    ]
    assert ops["active_bytes"].isna().all()
    step = run.steps().iloc[0]
    assert list(step[["step", "global_step", "global_rank", "device", "start_bytes"]]) == [
        0,
        7,
        3,
        "cuda:1",
        10 * MIB,
    ]
    assert step["duration_s"] == pytest.approx(100e-6)
    sizes = run.breakdown().set_index("category")["size_bytes"] // MIB
    assert sizes[sizes > 0].to_dict() == {"activation": 4, "gradient": 2, "other": 10}
    assert run.regions()[["region", "delta_bytes"]].to_numpy().tolist() == [["my::région [{", 4 * MIB]]


@pytest.mark.parametrize("lacking", [("Total",), ("Total", "Addr")], ids=["totals", "totals and addresses"])
def test_an_old_trace_has_levels_from_its_start(lacking):
    document = samples.trace()
    events = document["traceEvents"]
    events.append(samples.memory(101, 512, -1, 0))  # of a block that is older than the trace
    events[0]["name"], events[0]["args"]["Fwd thread id"] = "MmBackward", 1
    for event in events:
        event["args"] = {key: value for key, value in event["args"].items() if not key.startswith(lacking)}
        event["tid"] = str(event["tid"]) if event["ph"] == "X" else event["tid"]
    run = samples.load_trace(document)
    step, peak = run.steps().iloc[0], run.peak()
    assert list(step[["start_bytes", "peak_bytes", "allocated_bytes"]] // MIB) == [1, 4 + 2, 2]
    assert pd.isna(step["reserved_bytes"])
    assert (peak.exact, peak.phase, peak.op) == (False, "backward", "aten::mm")
    assert not run.regions()["peak_exact"].any()
    sizes = run.breakdown().set_index("category")["size_bytes"] // MIB
    assert sizes[sizes > 0].to_dict() == {"activation": 4, "gradient": 2}
    assert "counted from its start" in " ".join(run.summary().split())


def reversed_events(document):
    return json.dumps({**document, "traceEvents": document["traceEvents"][::-1]}).encode()


@pytest.mark.parametrize(
    "write",
    [
        lambda document: json.dumps(document, ensure_ascii=False).encode("utf-8-sig"),
        lambda document: json.dumps({**document, "traceName": "?"}).encode().replace(b'"?"', b'"\xff\xc7"'),
        lambda document: json.dumps(document, indent="\t", sort_keys=True).replace("\n", "\r\n").encode(),
        lambda document: json.dumps(json.loads(json.dumps(document), parse_int=float)).encode(),
        lambda document: gzip.compress(json.dumps(document).encode()),
        lambda document: samples.zstd(json.dumps(document).encode()),
        reversed_events,
    ],
    ids=["bom", "invalid bytes in a name", "crlf", "floats", "gzip", "zstd", "reversed"],
)
def test_the_same_trace_written_another_way_gives_the_same_tables(write):
    clean, other = samples.load_trace(samples.trace()), samples.load(write(samples.trace()))
    for table in ("steps", "ops", "tensors", "regions"):
        pd.testing.assert_frame_equal(getattr(other, table)(), getattr(clean, table)())


def profiled(**options):
    """Three steps of two layers on 32 rows, as torch's own profiler exports them."""
    model = nn.Sequential(nn.Linear(64, 128, bias=False), nn.Linear(128, 16, bias=False))
    optimizer, inputs = torch.optim.Adam(model.parameters()), torch.ones(32, 64)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(profile_memory=True, schedule=schedule, **options) as profiler:
        profiler.step()
        for _ in range(3):
            optimizer.zero_grad()
            line, loss = sys._getframe().f_lineno, model(inputs).sum()
            loss.backward()
            optimizer.step()
            profiler.step()
    profiler.export_chrome_trace("trace.json.gz")
    return memcallbacks.load("trace.json.gz"), line


WEIGHTS = (64 * 128 + 128 * 16) * 4


def test_a_real_cpu_trace_has_steps_phases_and_what_earlier_steps_left():
    run, _ = profiled()
    steps = run.steps()
    assert list(steps["global_step"]) == [1, 2, 3]
    assert not steps["peak_exact"].any()  # the weights are older than the profiler
    assert list(run.ops(step=1).query("op == 'aten::linear'")["alloc_bytes"]) == [32 * 128 * 4, 32 * 16 * 4]
    assert set(run.ops()["phase"]) == {"forward", "backward", "optimizer", "other"}
    sizes = run.breakdown("start", step=2).set_index("category")["size_bytes"]
    assert (sizes["gradient"], sizes["optimizer"]) == (WEIGHTS, 2 * WEIGHTS + 2 * 4)
    assert run.modules()["parameter_bytes"].isna().all()


def test_stacks_give_modules_and_sources_and_shapes_give_shapes():
    run, line = profiled(with_stack=True, record_shapes=True)
    products = run.ops(step=1).query("op == 'aten::linear' or op == 'aten::mm'")
    assert [module.removeprefix("Sequential_0.") for module in products["module"]] == [
        *("Linear_0", "Linear_1"),
        *("Linear_1", "Linear_1", "Linear_0"),
    ]
    with gzip.open("trace.json.gz") as file:  # older torch exports no lines of calls
        ending = f":{line}" if b"CallFrom" in file.read() else ""
    assert all(f"test_profiler_traces.py{ending}" in source for source in products["source"])
    state = run.tensors("end", step=2).query("category == 'optimizer' and size_bytes > 4")
    assert sorted(state["tensor_shape"]) == [(16, 128), (16, 128), (128, 64), (128, 64)]


def test_a_node_whose_tensor_hook_runs_an_op_keeps_its_module():
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    with torch.profiler.profile(profile_memory=True, with_stack=True) as profiler:
        hidden = first(torch.ones(2, 4))
        hidden.register_hook(lambda gradient: gradient * 2)
        second(hidden).sum().backward()
    profiler.export_chrome_trace("trace.json")
    products = memcallbacks.load("trace.json").ops().query("op == 'aten::mm'")
    assert list(products["module"]) == ["Linear_1", "Linear_1", "Linear_0"]


def test_a_trace_from_lightnings_profiler_has_whole_steps_and_real_module_names():
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.demos.boring_classes import BoringModel

    profiler = lightning.profilers.PyTorchProfiler(".", "fit", profile_memory=True)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "max_steps": 6, "limit_val_batches": 0, "logger": False}
    lightning.Trainer(profiler=profiler, **options, **quiet).fit(BoringModel())
    ops = memcallbacks.load(next(Path().glob("*.json"))).ops(step=1)
    named = ops[ops["op"].isin(["aten::linear", "aten::mm", "aten::add_"])].fillna({"module": ""})
    assert list(zip(named["phase"], named["module"], strict=True)) == [
        *(("forward", "layer"), ("backward", "layer")),
        *[("optimizer", "")] * 2,
    ]


def test_an_import_can_be_saved_and_needs_no_torch():
    samples.load_trace(samples.trace())
    run_python(
        """
        import sys, memcallbacks
        run = memcallbacks.load("trace.json")
        assert memcallbacks.load(run.save("copy")).ops().equals(run.ops())
        assert "torch" not in sys.modules
        """
    )
