"""Compiles initializer/http/gather.c into the wheel. Without a C compiler, the wheel is pure Python."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE, _LIBRARY = "initializer/http/gather.c", "initializer/http/libgather.so"


class CompileGather(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # It is built beside its source, where an editable install looks for it too.
        Path(self.root, _LIBRARY).unlink(missing_ok=True)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run(
                [*compiler, "-O2", "-shared", "-fPIC", "-o", _LIBRARY, _SOURCE], cwd=self.root, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"{_SOURCE} is not compiled, so its Python version will run: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(f"/{_LIBRARY}")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
