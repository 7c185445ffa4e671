"""The build's hook, which compiles the simulated GPU. If that fails, the package installs without it."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HOME = "memcallbacks/simulation"


class CompileSimulation(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, HOME, "build.py")))["build"]
        if version == "editable":
            failure = build()
        else:
            self._scratch = tempfile.TemporaryDirectory()  # it lasts until the wheel is written
            failure = build(Path(self._scratch.name))
            build_data["force_include"][self._scratch.name] = f"{HOME}/lib"
            if not failure:  # the libraries use nothing of Python's, so any version will do
                platform = sysconfig.get_platform().replace("-", "_")
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        if failure:
            self.app.display_warning(f"memcallbacks is built without its simulated GPU. {failure}")
