"""From a profiled step to the plan for a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from memcallbacks.capture.tensors.wrappers import class_name
from memcallbacks.errors import BudgetError
from memcallbacks.planning.plan import Plan, parameter_digest
from memcallbacks.planning.probe.passes import Probe
from memcallbacks.planning.search.frontier import Frontier
from memcallbacks.planning.search.module_candidates import module_problem
from memcallbacks.planning.search.op_candidates import op_problem
from memcallbacks.planning.search.problem import PlanSpan, Segment
from memcallbacks.planning.search.step import ModuleCall, StepProfile
from memcallbacks.units import format_bytes

LEVELS = {"module": module_problem, "op": op_problem}
_SAFE_SHARE = 0.97  # of the budget is aimed for where a small error could otherwise break it
_SPARE_BYTES = 256  # for the scalars that a loop keeps besides, such as the last loss


@dataclass
class Profile:
    """A probe's result, with how often the step calls each module."""

    probe: Probe
    step: StepProfile
    calls: dict[str, int]
    estimated: bool


class Search:
    """All the best plans for a profile, from which one is chosen for a budget."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.problem = LEVELS[profile.probe.level](profile.step)

    @cached_property
    def frontier(self) -> Frontier:
        return Frontier(self.problem)

    def plan(self, budget_bytes: int | None, spare_bytes: int = 0) -> Plan:
        """The quickest plan within a budget. It leaves `spare_bytes` of that unused, where it can."""
        problem, frontier = self.problem, self.frontier
        baseline = problem.peak(problem.plain())
        lowest = min(self._peak(frontier.plan(0)), baseline)
        wanted = lowest if budget_bytes is None else budget_bytes
        if wanted < lowest:
            finer = ' level="op" may go lower.' if self.profile.probe.level == "module" else ""
            raise BudgetError(
                f"No plan meets the budget of {format_bytes(wanted)}. The lowest peak that can be met is "
                f"{format_bytes(lowest)} ({lowest} bytes), down from {format_bytes(baseline)}.{finer}",
                lowest,
            )
        wanted = max(lowest, wanted - spare_bytes)
        # On a GPU a block's size depends on the cache, so there too the prediction is not exact.
        if self.profile.estimated or self.profile.probe.device.type != "cpu":
            wanted = max(lowest, int(wanted * _SAFE_SHARE))
        if wanted >= baseline:
            return self.describe(problem.plain(), budget_bytes)
        return self.describe(frontier.cheapest(wanted - _SPARE_BYTES) or frontier.plan(0), budget_bytes)

    def peak_of(self, spans: Sequence[PlanSpan]) -> int | None:
        """This step's peak under the spans of another step's plan; None if it cannot run them all."""
        border, segments, left = 0, [], set(spans)
        while choices := self.problem.segments.get(border):
            segments.append(next((each for each in choices if each.span in left), choices[0]))
            border, left = segments[-1].end, left - {segments[-1].span}
        return None if left else self._peak(segments)

    def _peak(self, segments: list[Segment]) -> int:
        return self.problem.peak(segments) + _SPARE_BYTES * any(segment.span for segment in segments)

    def describe(self, segments: list[Segment], budget_bytes: int | None = None) -> Plan:
        profile, model = self.profile, self.profile.probe.model
        spans = [segment.span for segment in segments if segment.span]
        names = {name for span in spans for name, _ in span.calls}
        if spans:
            names.add(next(iter(profile.calls)))  # the first module to be called shows where a step begins
        peak, seconds = self._peak(segments), sum(segment.seconds for segment in segments)
        peaks = (self.frontier.peaks + _SPARE_BYTES).tolist()
        points = zip(peaks, self.frontier.seconds.tolist(), strict=True)
        baseline = self.problem.peak(self.problem.plain())
        frontier = {p: s for p, s in points if s and p < baseline} | {baseline: 0.0, peak: seconds}
        return Plan(
            level=profile.probe.level,
            budget_bytes=budget_bytes,
            baseline_peak_bytes=baseline,
            predicted_peak_bytes=peak,
            predicted_extra_time_s=seconds,
            step_time_s=float(profile.step.seconds[-1]),
            estimated=profile.estimated,
            approximate=self.frontier.approximate,
            _spans=tuple(spans),
            _modules={
                n: (class_name(model.get_submodule(n)), c) for n, c in profile.calls.items() if n in names
            },
            _parameters=parameter_digest(model),
            _frontier=tuple(sorted(frontier.items())),
            _refusals=dict(_refusals(profile.step.calls)),
        )


def _refusals(calls: list[ModuleCall]) -> Iterator[tuple[str, str]]:
    """The innermost calls that were ruled out, with the reasons."""
    for call in calls:
        inner = list(_refusals(call.children))
        yield from inner or ([(call.name, call.refusal)] if call.name and call.refusal else [])
