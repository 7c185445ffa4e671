"""How close `plan_split` and `max_batch_size` come to real runs: `python -m benchmarks.sizing`.

It exits with 1 if a stage is off by more than 10%, or a batch's peak by more than 5%.
"""

import gc
import sys
import tempfile

import torch
from torch import nn

from benchmarks.planner import build
from benchmarks.workloads import mean_square
from memcallbacks import MemoryTracker, max_batch_size, plan_split


def tracked(model, backward, folder, **adam):
    """A run of two AdamW steps, which leaves no tensor behind."""
    gc.collect()
    optimizer = torch.optim.AdamW(model.parameters(), **adam) if list(model.parameters()) else None
    with MemoryTracker(model, optimizer, dirpath=tempfile.mkdtemp(dir=folder)) as tracker:
        for _ in range(2):
            with tracker.step():
                backward()
                if optimizer:
                    optimizer.step()
                model.zero_grad()
    return tracker.results


def split_errors(model, batch, n_devices, folder, **adam):
    """For each stage of a Sequential, its predicted peak over the peak of training it alone, minus 1."""
    whole = tracked(model, lambda: mean_square(model, batch).backward(), folder, **adam)
    split, errors, received = plan_split(whole, n_devices), [], batch
    for number, row in enumerate(split.stages.itertuples()):
        stage = nn.Sequential(*map(model.get_submodule, row.layers))

        def backward(stage=stage, received=received, number=number):
            received.requires_grad_(number > 0).grad = None
            if number == n_devices - 1:
                return mean_square(stage, received).backward()
            sent = stage(received)
            return sent.backward(torch.ones_like(sent))

        steps = tracked(stage, backward, folder, **adam).steps(device="cpu")
        own = sum(tensor.nbytes for tensor in (*stage.parameters(), *stage.buffers(), received))
        others = steps["start_bytes"].iloc[0] - own  # the other stages' weights, which are here too
        errors.append(row.predicted_peak_bytes / (steps["peak_bytes"].max() - others) - 1)
        with torch.no_grad():
            received = stage(received)
    return split, errors


def batch_error(model, loss, sample, sizes, folder):
    """The peak that is predicted for the last size from the first two, over the measured one, minus 1."""

    def run(size):
        batch = torch.cat([sample] * size)
        return tracked(model, lambda: loss(batch).backward(), folder)

    *small, large = sizes
    runs = {size: run(size) for size in small}
    measured = run(large).peak().peak_bytes
    return max_batch_size(runs, measured).peak_bytes_at(large) / measured - 1


def chains():
    for name in ("resnet18", "resnet50"):
        case = build(name)
        yield name, nn.Sequential(*case.chain, case.model.avgpool, nn.Flatten(), case.model.fc), case.batch
    case = build("densenet121")
    yield "densenet121", case.model.features, case.batch
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(8))
    yield "transformer", nn.Sequential(*layers), torch.randn(4, 256, 256)


def main():
    torch.set_num_threads(1)
    met = True
    with tempfile.TemporaryDirectory() as folder:
        for name, model, batch in chains():
            for n_devices in (2, 4):
                split, errors = split_errors(model, batch, n_devices, folder)
                met &= max(map(abs, errors)) <= 0.10
                print(
                    f"{name} cut at {split.cuts}: stages off by",
                    *(f"{error:+.1%}" for error in errors),
                    flush=True,
                )
        for name in ("toy", "resnet18", "resnet50", "densenet121", "gpt2"):
            case = build(name)
            sizes = (32, 64, 256) if name == "toy" else (2, 4, 16)
            error = batch_error(case.model, case.loss, case.batch[:1], sizes, folder)
            met &= abs(error) <= 0.05
            print(
                f"{name} at batch {sizes[2]}, from {sizes[0]} and {sizes[1]}: off by {error:+.2%}", flush=True
            )
    print("Every target is met." if met else "A target is missed.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
