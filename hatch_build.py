"""The build's hook. It compiles the recorder and the simulated GPU, and can do without either."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RECORDER, SIMULATION = "memcallbacks/capture/native", "memcallbacks/simulation"


class Compile(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()  # it lasts until the wheel is written
        included = None if version == "editable" else build_data["force_include"]
        has_recorder = self._compile("recorder", RECORDER, RECORDER, included)
        has_simulation = self._compile("simulated GPU", SIMULATION, f"{SIMULATION}/lib", included)
        if included and has_recorder:
            build_data.update(pure_python=False, infer_tag=True)
        elif included and has_simulation:  # it uses nothing of Python's, so any version will do
            build_data.update(pure_python=False, tag=f"py3-none-{sysconfig.get_platform().replace('-', '_')}")

    def _compile(self, name: str, home: str, target: str, included: dict[str, str] | None) -> bool:
        """Compile one part for the wheel's `included` files, or else in place."""
        folder = Path(self.root if included is None else self._scratch.name, target)
        failure = runpy.run_path(str(Path(self.root, home, "build.py")))["build"](folder)
        if included is not None:
            included[str(folder)] = target
        if failure:
            self.app.display_warning(f"memcallbacks is built without its {name}. {failure}")
        return not failure
