"""Loads the pickles of release 0.1.0, which name private classes in modules that are gone."""

from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

State = dict[str, Any]

# Where each old module's classes are now. None is for those that are only taken apart, or thrown away.
_MOVED = {
    "analysis.oom": "diagnosis.oom",
    "analysis.sizing": "planning.batch_size",
    "analysis.splitting": "planning.split",
    "planner.plan": "planning.plan",
    "recompute.module_spans": "planning.recompute.module_spans",
    "recompute.op_spans": "planning.recompute.op_spans",
    "recompute.patching": "planning.recompute.patching",
    "reports.plots.canvas": "reports.plots.figures",
    "reports.text": "terminal",
    "solvers.errors": "errors",
    "solvers.pieces": "planning.search.problem",
    "store.reader": "store.folder_data",
    "store.records": "store.run_data",
    **dict.fromkeys(("capture.subjects", "reports.metrics", "store.handover", "store.location", "tracker")),
}
_RENAMED = {"FolderRecords": "FolderData", "MemoryRecords": "MemoryData", "_refuse_replica": "REPLICA_GUARD"}
_RENAMED |= {"Picture": "NotebookFigure", "Shown": "PrintedText"}


def _plan_state(old: State) -> State:
    state = {name.lstrip("_"): value for name, value in old.items()}
    return state | {"version": 1, "spans": [span._asdict() for span in state["spans"]]}


def _module_spans_state(old: State) -> State:
    return old | {"spans": [span._asdict() for span, index in old["places"].values() if index == 0]}


def _op_spans_state(old: State) -> State:
    spans = [span._asdict() for by_node in old["spans"].values() for span in by_node.values()]
    return old | {"spans": spans, "model": None}


def _memory_state(old: State) -> State:
    message = resolve_name("memcallbacks.store.notes:Message")
    return old | {"facts": [message(topic=note["topic"], message=note["message"]) for note in old["facts"]]}


def _batch_size_state(old: State) -> State:
    fixed, per_sample = old["_lines"]
    return {"_curve": SimpleNamespace(at=lambda size: round((fixed + per_sample * size).max()))}


_UPGRADES = {"Plan": _plan_state, "ModuleRecomputer": _module_spans_state, "OpRecomputer": _op_spans_state}
_UPGRADES |= {"MemoryRecords": _memory_state, "BatchSize": _batch_size_state}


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
        getattr(self, "__setstate__", vars(self).update)(upgrade(old))

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


def _find(old_module: str, name: str) -> Any:
    if old_module not in _MOVED or name.startswith("__"):
        raise AttributeError(f"memcallbacks.{old_module} is gone, and has no {name!r}")
    if _MOVED[old_module] is None:
        return SimpleNamespace
    found = resolve_name(f"memcallbacks.{_MOVED[old_module]}:{_RENAMED.get(name, name)}")
    return _upgrading(found, _UPGRADES[name]) if name in _UPGRADES else found


class OldModules:
    """An import hook that makes up the old modules. It is last, and sees only imports that would fail."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_old = any(f"memcallbacks.{old}.".startswith(f"{name}.") for old in _MOVED)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__.removeprefix("memcallbacks."))
