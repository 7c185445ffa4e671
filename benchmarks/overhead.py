"""What watching costs: `python -m benchmarks.overhead [--steps 1000] [--workloads mlp gpt] [--device cuda]`.

Every variant trains its own copy of a workload on a thread of its own, and the threads take turns, a few
steps each. So all variants meet the same machine, and a recording never sees another variant's steps.
"""

import argparse
import logging
import statistics
import tempfile
import threading
import time
import warnings
from functools import partial

import lightning as L
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.distributed._tools.mem_tracker import MemTracker

from benchmarks import workloads
from memcallbacks import MemoryTracker, MemoryTrackerCallback
from memcallbacks.capture.profiler.log_levels import quiet_kineto
from memcallbacks.capture.profiler.recordings import LightRecording
from memcallbacks.capture.profiler.slot import standalone_recording

SHORT_RUN = 30  # steps, for the variants whose every step costs the same


def unwatched(workload, steps):
    for _ in steps:
        workload.step()


def tracked(workload, steps, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        MemoryTracker(workload.model, workload.optimizer, dirpath=folder, **options) as tracker,
    ):
        for _ in steps:
            with tracker.step():
                workload.step()


def light_recording(workload, steps):
    for _ in steps:
        recording = LightRecording()
        workload.step()
        recording.close()
        recording.sizes()


def mem_tracker(workload, steps):
    tracker = MemTracker()
    tracker.track_external(workload.model, workload.optimizer)
    for _ in steps:
        with tracker:
            workload.step()
        tracker.reset_mod_stats()


def profiler(workload, steps):
    for _ in steps:
        with quiet_kineto(), torch.profiler.profile(profile_memory=True) as profile:
            workload.step()
        profile.key_averages()


def lightning(workload, steps, callbacks=()):
    class Module(L.LightningModule):
        def training_step(self, batch):
            return workload.loss(workload.model, *workload.batch)

        def configure_optimizers(self):
            return workload.optimizer

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return steps

    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator=workload.batch[0].device.type,
            devices=1,
            callbacks=list(callbacks),
            logger=CSVLogger(folder),
            max_epochs=1,
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(Module(), torch.utils.data.DataLoader(Batches(), batch_size=None))


def take_turns(variants, name, device, count, turn):
    """The seconds of each variant's turns. The first includes its set-up, and the last its clean-up."""
    batons = [threading.Semaphore(0) for _ in variants]
    seconds = {label: [] for label in variants}

    def run(index, label):
        batons[index].acquire()
        workload = workloads.build(name, device)
        for _ in range(3):
            workload.step()
        workload.optimizer.zero_grad()
        began = time.perf_counter()

        def hand_over():
            if device != "cpu":
                torch.cuda.synchronize()
            seconds[label].append(time.perf_counter() - began)
            batons[(index + 1) % len(batons)].release()

        def steps():
            nonlocal began
            for step in range(count):
                if step and step % turn == 0:
                    hand_over()
                    batons[index].acquire()
                    began = time.perf_counter()
                yield step

        variants[label](workload, steps())
        hand_over()

    threads = [threading.Thread(target=run, args=pair, daemon=True) for pair in enumerate(variants)]
    for thread in threads:
        thread.start()
    batons[0].release()
    for thread in threads:
        thread.join()
    return seconds


def report(seconds, *, total):
    """Each variant against the first: the ratio of totals or the median ratio, and the turns' quartiles."""
    (_, base), *others = seconds.items()
    for label, own in others:
        low, median, high = statistics.quantiles([a / b for a, b in zip(own, base, strict=True)], n=4)
        ratio = sum(own) / sum(base) if total else median
        print(f"  {label:<40}{ratio:6.2f}x  ({low:.2f}-{high:.2f})", flush=True)


def bookkeeping_microseconds(count=2000):
    """Our own work per untraced step where no recording runs, as on a GPU: the quartiles of 20 rounds."""
    with tempfile.TemporaryDirectory() as folder, MemoryTracker(devices=[], dirpath=folder) as tracker:
        rounds = []
        for _ in range(20):
            began = time.perf_counter()
            for _ in range(count):
                with tracker.step():
                    pass
            rounds.append((time.perf_counter() - began) / count * 1e6)
    return statistics.quantiles(rounds, n=4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--device", nargs="+", default=["cpu"] + ["cuda"] * torch.cuda.is_available())
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with standalone_recording():  # Kineto complains unless its first use is on the main thread
        pass

    for device in arguments.device:
        for name in arguments.workloads:
            measure = partial(take_turns, name=name, device=device)
            whole_run = {"unwatched": unwatched, "unwatched again (noise)": unwatched}
            if device == "cpu":
                whole_run["light recording alone (floor)"] = light_recording
            whole_run["memcallbacks, default options"] = tracked
            seconds = measure(whole_run, count=arguments.steps, turn=10)
            step_ms = sum(seconds["unwatched"]) / arguments.steps * 1000
            print(f"{name} on {device}: {step_ms:.1f} ms a step, {arguments.steps} steps")
            report(seconds, total=True)
            every_step = {
                "unwatched": unwatched,
                "memcallbacks, a traced step": partial(tracked, trace="all"),
                "torch MemTracker": mem_tracker,
                "torch.profiler with key_averages()": profiler,
            }
            report(measure(every_step, count=SHORT_RUN, turn=1), total=False)
            monitor = partial(lightning, callbacks=[DeviceStatsMonitor(cpu_stats=True)])
            ours = partial(lightning, callbacks=[MemoryTrackerCallback(trace="none", verbose=False)])
            under_lightning = {
                "plain": lightning,
                "Lightning: our untraced step": ours,
                "Lightning: DeviceStatsMonitor": monitor,
            }
            report(measure(under_lightning, count=SHORT_RUN, turn=1), total=False)
    low, median, high = bookkeeping_microseconds()
    print(f"devices=[]: {median:.0f} microseconds per untraced step ({low:.0f}-{high:.0f})")


if __name__ == "__main__":
    main()
