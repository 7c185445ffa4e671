"""Loads the pickles of release 0.1.0, which name private classes in modules that are gone."""

from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

State = dict[str, Any]

# By old module and name, where each is now. None is for what is only taken apart, or thrown away.
_MOVED: dict[str, dict[str, str | None]] = {
    "analysis.oom": {"OutOfMemory": "diagnosis.oom:OutOfMemory"},
    "analysis.sizing": {"BatchSize": "planning.batch_size:BatchSize"},
    "analysis.splitting": {"Split": "planning.split:Split"},
    "capture.subjects": {"Subjects": None},
    "planner.plan": {"Plan": "planning.plan:Plan"},
    "recompute.module_spans": {"ModuleRecomputer": "planning.recompute.module_spans:ModuleRecomputer"},
    "recompute.op_spans": {"OpRecomputer": "planning.recompute.op_spans:OpRecomputer"},
    "recompute.patching": {
        "Forward": "planning.recompute.patching:Forward",
        "Handle": "planning.recompute.patching:Handle",
        "_refuse_replica": "planning.recompute.patching:REPLICA_GUARD",
        "_Progress": None,
    },
    "reports.metrics": {"Unlogged": None},
    "reports.plots.canvas": {"Picture": "reports.plots.figures:Picture"},
    "reports.text": {"Shown": "terminal:Shown"},
    "solvers.errors": {name: f"errors:{name}" for name in ("PlanError", "BudgetError", "RecomputeError")},
    "solvers.pieces": {name: f"planning.search.problem:{name}" for name in ("ModuleSpan", "OpSpan")},
    "store.handover": {"Handover": None},
    "store.location": {"Location": None},
    "store.reader": {"FolderRecords": "store.folder_data:FolderRecords"},
    "store.records": {"MemoryRecords": "store.run_data:MemoryRecords"},
    "tracker": {"Tracker": None},
}


def _plan_state(old: State) -> State:
    state = {name.lstrip("_"): value for name, value in old.items()}
    return state | {"version": 1, "spans": [span._asdict() for span in state["spans"]]}


def _module_spans_state(old: State) -> State:
    return old | {"spans": [span._asdict() for span, index in old["places"].values() if index == 0]}


def _op_spans_state(old: State) -> State:
    spans = [span._asdict() for by_node in old["spans"].values() for span in by_node.values()]
    return old | {"spans": spans, "model": None}


_UPGRADES = {"Plan": _plan_state, "ModuleRecomputer": _module_spans_state, "OpRecomputer": _op_spans_state}


def adapter_state(old: State) -> State:
    """Today's state for a Lightning callback or a `MemoryTracker` that was pickled attribute by attribute."""
    tracker, ours = old["_tracker"], ("_tracker", "_unlogged", "_subjects")
    folder = tracker.location._folder or tracker.location._earlier
    return {
        "options": vars(tracker.options),
        "run": {"version": 1, "path": folder and str(folder), "run_id": tracker.location._run_id},
        "attributes": {name: value for name, value in old.items() if name not in ours},
    }


def _upgrading(cls: type, upgrade: Callable[[State], State]) -> type:
    """A stand-in for the class, whose instances turn into real ones as they get their old state."""

    def set_state(self: Any, old: State) -> None:
        object.__setattr__(self, "__class__", cls)
        self.__setstate__(upgrade(old))

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


class OldModules:
    """An import hook that makes up the old modules. It is last, and sees only imports that would fail."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_old = any(f"memcallbacks.{old}.".startswith(f"{name}.") for old in _MOVED)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        for name, place in _MOVED.get(module.__name__.removeprefix("memcallbacks."), {}).items():
            value = resolve_name(f"memcallbacks.{place}") if place else SimpleNamespace
            setattr(module, name, _upgrading(value, _UPGRADES[name]) if name in _UPGRADES else value)
