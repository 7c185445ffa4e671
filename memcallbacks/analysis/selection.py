"""Chooses the traced steps that a question is about."""

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa

from memcallbacks.analysis.traced_step import TracedStep, known
from memcallbacks.errors import UsageError
from memcallbacks.options import is_index
from memcallbacks.store.run_data import Filter, RunData, empty, listing, to_frame

STEP_COLUMNS = ["global_rank", "step", "device", "stage", "start_bytes", "peak_bytes", "peak_exact", "traced"]


def traced_steps(
    run: RunData, where: Filter, step: int | None = None, epoch: int | None = None
) -> list[TracedStep]:
    """The traced steps that fit the filters. If `step` or `epoch` has none, it raises with what there is."""
    rows = run.frame("steps", where, [*STEP_COLUMNS, "epoch"], keep=lambda t: t.filter(t["traced"]))
    chosen = rows = rows[rows["peak_bytes"].notna()]
    for column, wanted in (("step", step), ("epoch", epoch)):
        if wanted is None:
            continue
        if not is_index(wanted):
            raise UsageError(f"{column}={wanted!r} is not valid. Pass a whole number from 0.")
        chosen = chosen[chosen[column] == wanted]
        if chosen.empty:
            have = listing(sorted(rows[column].dropna().unique()))
            fix = f"trace=[{wanted}] or trace='all'" if column == "step" else "trace='all'"
            raise UsageError(
                f"{column.capitalize()} {wanted} was not traced. Traced {column}s: {have}. Track with {fix}."
            )
    return traced_among(run, chosen)


def traced_among(run: RunData, rows: pd.DataFrame) -> list[TracedStep]:
    """The traced steps among some rows of `steps()`."""
    rows = rows[STEP_COLUMNS].dropna(subset="peak_bytes").fillna({"start_bytes": 0, "peak_exact": False})
    return [
        TracedStep(run, int(rank), int(step), device, known(stage), int(start), int(peak), bool(exact))
        for rank, step, device, stage, start, peak, exact, traced in rows.itertuples(index=False)
        if known(traced)
    ]


def by_height(steps: Sequence[TracedStep], *, steady: bool = False) -> list[TracedStep]:
    """The highest peak first, and of equal ones the earliest.

    A prediction needs a `steady` step: the first lacks what steps leave to each other, so it loses a tie.
    """
    first = min((each.step for each in steps), default=0)
    return sorted(steps, key=lambda each: (-each.peak_bytes, steady and each.step == first, each.step))


def highest(steps: Sequence[TracedStep], *, steady: bool = False) -> TracedStep | None:
    return next(iter(by_height(steps, steady=steady)), None)


def select(run: RunData, where: Filter, step: int | None) -> list[TracedStep]:
    """Each device of the step asked for, or else of the highest one. It raises if no step was traced."""
    steps = traced_steps(run, where, step)
    return devices_of(required(highest(steps)), steps)


def required(step: TracedStep | None) -> TracedStep:
    if step is None:
        raise UsageError("No step of this run was traced. Track with trace='auto', 'all', or step numbers.")
    return step


def devices_of(step: TracedStep, steps: Sequence[TracedStep]) -> list[TracedStep]:
    return [each for each in steps if (each.global_rank, each.step) == (step.global_rank, step.step)]


def joined(name: str, steps: Sequence[TracedStep]) -> pd.DataFrame:
    """The "ops" or "storages" of several steps as one table, in which a step's devices stay interleaved."""
    files = {(each.global_rank, each.step): each.run for each in steps}
    table = to_frame(pa.concat_tables([empty(name), *(run.trace(name, *key) for key, run in files.items())]))
    return table[table["device"].isin({each.device for each in steps})].reset_index(drop=True)
