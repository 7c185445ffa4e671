"""`memcallbacks run`, on real processes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import memcallbacks
from memcallbacks.cli import main
from tests.launch.commands import RUN, TORCHRUN, environment, execute, run, write
from tests.support import MIB, ROOT

LOOP = """
import os, sys, torch

def train(steps=50, wrap=lambda model: model):
    model = wrap(torch.nn.Linear(512, 512, bias=False))
    optimizer = torch.optim.SGD(model.parameters())
    try:
        for step in range(steps):
            model(torch.ones(4, 512)).sum().backward()
            optimizer.step()
            print("update", flush=True)
    finally:
        print("cleaned up", flush=True)
"""


@pytest.mark.parametrize("how", [["folder/show.py"], ["-m", "folder.show"]], ids=" ".join)
def test_the_script_sees_what_python_shows_it(how):
    Path("folder").mkdir()
    write("MINE = True", "folder/sitecustomize.py")
    write(
        """
        import signal, sys, sitecustomize
        print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path)
        print(sys.flags, sys.stdout.write_through)
        print(sorted(globals()), sitecustomize.MINE, sys._getframe().f_back is None, "torch" in sys.modules)
        print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)])
        sys.exit(7)
        """,
        "folder/show.py",
    )
    python, words = [sys.executable, "-u", "-O"], [*how, "--steps", "x", "--", "-m", "", "--help"]
    options = {"status": 7, "PYTHONUNBUFFERED": "", "PYTHONPATH": f"folder:{environment()['PYTHONPATH']}"}
    ours = execute(*python, *RUN[1:], "--steps=2", *words, warns="nothing was tracked", **options)
    assert ours.stdout == execute(*python, *words, **options).stdout


def test_signals_reach_the_script_itself():
    write("""
        import os, sys
        print(os.getpid(), flush=True)
        sys.stdin.read()
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "train.py"], **pipes, env=environment()) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_the_traceback_is_the_scripts_own():
    write("""
        import torch

        class Broken(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x + 1)
            backward = staticmethod(lambda context, gradient: torch.nn.Linear(3, 3)(gradient))

        Broken.apply(torch.nn.Linear(8, 8)(torch.ones(8))).sum().backward()
    """)
    ours = run("train.py", status=1)
    assert ours.stderr == execute(sys.executable, "train.py", status=1).stderr
    assert memcallbacks.load("memory_logs").status == {0: "failed"}


def test_steps_stop_a_loop_and_print_the_summary():
    write(LOOP + "os.mkdir('away'); os.chdir('away'); train(); print('saved')")
    printed = run("--steps", "3", "--dirpath", "out", "train.py").stdout
    assert printed.startswith(3 * "update\n" + "cleaned up\nPeak: ") and "saved" not in printed
    found = memcallbacks.load("out")
    assert (len(found.steps()), found.status, found.simulated) == (3, {0: "finished"}, None)
    assert found.peak().exact


def test_a_real_run_loads_nothing_of_the_simulation_and_leaves_no_file(tmp_path):
    Path("temporary").mkdir()
    write(LOOP + "train(2); print([name for name in sys.modules if 'memcallbacks.simulation' in name])")
    assert "\n[]\n" in run("train.py", TMPDIR=str(tmp_path / "temporary")).stdout
    assert list(Path("temporary").glob("memcallbacks*")) == []


def test_a_script_with_no_optimizer_gets_its_peak_and_its_leak():
    write("""
        import torch
        torch.empty(2**24)

        @torch.inference_mode()
        def main():
            model, outputs = torch.nn.Linear(256, 256).eval(), []
            for _ in range(60):
                outputs.append(model(torch.ones(256, 256)))

        main()
    """)
    run("train.py", warns="`outputs`")
    found = memcallbacks.load("memory_logs")
    assert found.peak().peak_bytes == 64 * MIB and found.peak().source.endswith("train.py:3")
    assert list(found.findings().query("kind == 'leak'").holder) == ["outputs"]


def test_the_example():
    printed = run(ROOT / "examples/unedited/plain_loop.py").stdout
    assert "Epoch 2: " in printed and "\n54 steps, " in printed
    assert list(memcallbacks.load("memory_logs").epochs().step_count) == [16, 2] * 3


def test_a_script_with_no_model_gets_its_peak():
    write("import torch\nkept = torch.empty(2**18)\ntorch.empty(2**20)")
    assert run("train.py").stdout.startswith("Peak: 5.0 MiB on cpu")


def test_the_profiler_makes_up_no_peak_for_a_script_with_no_step():
    write("import torch\ntorch.empty(2**20)")
    assert run("train.py", warns="nothing was tracked", MEMCALLBACKS_ENGINE="profiler").stdout == ""


def test_a_script_that_only_prints_its_help_makes_no_run():
    write("import argparse, torch\nargparse.ArgumentParser().parse_args()")
    assert "Peak" not in run("train.py", "--help", warns="nothing was tracked").stdout
    assert not Path("memory_logs").exists()


@pytest.mark.parametrize(
    "code",
    [
        "torch.empty(2**50)",
        "model = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Upsample(2**50))\n"
        "try: model(torch.ones(1, 1, 1))\nexcept Exception: sys.exit(1)",
    ],
    ids=["in set-up", "as under Hydra"],
)
def test_running_out_of_memory_is_reported(code):
    write("import sys, torch\n" + code)
    assert "Out of memory on cpu" in run("train.py", status=1).stderr
    assert memcallbacks.load("memory_logs").oom.requested_bytes == 4 * 2**50


def test_the_error_that_ends_a_script_holds_nothing_and_its_step_is_no_growth():
    write("""
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Upsample(256))
        optimizer = torch.optim.SGD(model.parameters())
        resumed = torch.ones(2**22)
        for step in range(12):
            model[2].size = 2**40 if step == 11 else 256
            model(torch.ones(1, 16384 if step == 11 else 64, 256)).sum().backward()
            optimizer.step()
    """)
    printed = run("train.py", status=1).stderr
    results = memcallbacks.load("memory_logs")
    assert "`resumed` (a global of train.py) holds 16.0 MiB" in " ".join(printed.split())
    assert "sys.last_value" not in set(results.tensors()["holder"])
    assert printed.count("held by") == 1
    assert "leak" not in set(results.findings()["kind"])
    assert [tip.split()[0] for tip in results.oom.advice] == ["Cap", "`resumed`"]  # nothing else would help


def test_a_fault_of_ours_does_not_break_the_import_of_torch():
    write("import sys\nsys.modules['memcallbacks.launch.signs'] = None\n" + LOOP + "train(2)")
    assert run("train.py", warns="only trainers|nothing was tracked").stdout.count("update") == 2


def test_the_scripts_own_tracker_is_the_only_one():
    write("""
        from memcallbacks import MemoryTracker
        import torch

        model = torch.nn.Linear(8, 8)
        model(torch.ones(8))
        with MemoryTracker(model, dirpath="own") as tracker:
            for _ in range(9):
                with tracker.step():
                    model(torch.ones(8)).sum().backward()
    """)
    assert run("--steps", "4", "train.py").stdout.count("Peak: ") == 1
    assert len(memcallbacks.load("own").steps()) == 4
    assert not Path("memory_logs").exists()


RANK = (
    LOOP
    + """
def work(rank, method):
    torch.distributed.init_process_group("gloo", method, rank=rank, world_size=2)
    train(wrap=torch.nn.parallel.DistributedDataParallel)

if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), "env://")
    else:
        method = f"file://{os.getcwd()}/store"
        torch.multiprocessing.start_processes(work, (method,), 2, start_method=sys.argv[1])
    print("saved")
"""
)
OURS = ["--steps", "3", "--dirpath", "out"]


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, *TORCHRUN, *RUN[1:], *OURS, "train.py"],
        [*RUN, *OURS, *TORCHRUN, "train.py"],
        [*RUN, *OURS, "train.py", "spawn"],
        [*RUN, *OURS, "train.py", "fork"],
    ],
    ids=["under torchrun", "over torchrun", "spawn", "fork"],
)
def test_ranks_write_one_run_and_stop_together(command):
    write(RANK)
    printed = execute(*command).stdout
    assert (printed.count("update"), printed.count("Peak: "), printed.count("saved")) == (6, 1, 0)
    found = memcallbacks.load("out")
    assert found.status == {0: "finished", 1: "finished"}
    assert found.breakdown(step=2).set_index("category").size_bytes["parameter"] == 512 * 512 * 4
    assert [path.name for path in Path().iterdir() if path.is_dir()] == ["out"]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_loaders_workers_are_not_tracked(method):
    write(f"""
        import torch

        class Data(list):
            def __getitem__(self, index):
                return torch.nn.Linear(8, 8)(torch.ones(8)).detach()

        if __name__ == "__main__":
            model = torch.nn.Linear(8, 8)
            options = dict(num_workers=1, multiprocessing_context="{method}")
            for batch in torch.utils.data.DataLoader(Data(range(5)), **options):
                model(batch).sum().backward()
    """)
    run("train.py")
    assert [len(memcallbacks.load(folder).steps()) for folder in Path("memory_logs").iterdir()] == [5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to run"),
        (["-m"], "nothing to run"),
        (["--steps", "0", "train.py"], "'0' is not a count"),
        (["--step", "3", "train.py"], "unrecognized arguments: --step"),
        (["--dirpath", __file__, "train.py"], "is a file"),
        (["--gpu", "a100", "train.py"], "named 'a100'. Choose one of t4, l4, rtx4090"),
        (["--gpu", "l4x0", "train.py"], "at least 1, not 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
