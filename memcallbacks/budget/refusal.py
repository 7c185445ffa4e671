"""Says why a budget cannot be met: what the lowest peak is made of, and what else would lower it."""

import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch

from memcallbacks.options import Options
from memcallbacks.planning.plan import Plan
from memcallbacks.planning.probe.passes import Probe
from memcallbacks.planning.probe.sharded import unreduced_bytes
from memcallbacks.run import Run
from memcallbacks.savings import BEST
from memcallbacks.terminal import printable
from memcallbacks.tracking.tracker import Tracker
from memcallbacks.units import format_bytes


class _OwnTracker(Tracker):
    """One whose run is ours, also under `memcallbacks run`."""

    supervisor = None


def account(probe: Probe, batch: Any, plan: Plan | None, *, overfills: bool = False) -> str:
    """Lines about a step under this plan, which is tracked and then undone.

    A step that `overfills` the device keeps no activations, so that it fails for what no plan can save.
    """
    # Whatever goes wrong here must not hide the refusal itself.
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:
        tracker = _OwnTracker(Options(trace="all", dirpath=folder, reset_peaks=False, verbose=False))
        tracker.is_silent = True
        applied = plan.apply(probe.model) if plan else nullcontext()
        with applied, probe.rehearsal(batch, keeps_activations=not overfills) as step:
            tracker.ensure_started([probe.model], probe.optimizers)
            try:
                for number in range(2):  # the first makes the optimizer's state
                    tracker.begin_step("train", batch, number, None)
                    step()
            except torch.OutOfMemoryError as error:
                tracker.stop(error)
            finally:
                tracker.stop()
        return "".join(
            f"\n{printable(line)}" for line in _lines(tracker.results, unreduced_bytes(probe.model))
        )
    return ""


def _lines(run: Run, unreduced: int) -> Iterator[str]:
    sizes = run.breakdown().set_index("category")["size_bytes"]
    sizes["gradient"] += unreduced  # the tracked step reduced them at once
    sizes = sizes.sort_values(ascending=False)
    parts = [f"{name} {format_bytes(size)}" for name, size in sizes[sizes > sizes.sum() / 200].items()]
    yield f"{'When memory ran out, it held' if run.oom else 'That peak is made of'} {', '.join(parts)}."
    changes = run.savings()
    for row in changes[changes["change"] != "checkpointing"].head(BEST).itertuples():
        peak = f"{'at least ' if row.is_lower_bound else ''}{format_bytes(row.predicted_peak_bytes)}"
        yield f"- With {row.change}, the peak would be {peak}: {row.how}"
