"""Runs the built image: its entrypoint as PID 1, on a read-only root, with no capabilities."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support.command import Result, Running, Variables

_UNSHARE = ("unshare", "--mount", "--pid", "--fork", "--kill-child")
_NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "STORAGE_RETRY_SECONDS": "20"}


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict

    def start(
        self,
        *arguments: object,
        env: Variables | None = None,
        volumes: Mapping[str, Path] | None = None,
        read_only: Mapping[str, Path] | None = None,
        user: str | None = None,
        entrypoint: Sequence[str] | None = None,
    ) -> Running:
        """Mounts go by their path in the container. As in Kubernetes, a UID alone has group 0."""
        uid, _, gid = (user or self.config["User"]).partition(":")
        variables = dict(pair.split("=", 1) for pair in self.config["Env"]) | {"HOME": "/"} | _NO_METADATA
        spec = {
            "root": self.root,
            "mounts": {target: (source, False) for target, source in (volumes or {}).items()}
            | {target: (source, True) for target, source in (read_only or {}).items()},
            "uid": uid,
            "gid": gid or 0,
            "command": [*(entrypoint or self.config["Entrypoint"]), *arguments],
            "env": variables | dict(env or {}),
        }
        enter = Path(__file__).with_name("enter.py")
        return Running([*_UNSHARE, sys.executable, "-P", enter, json.dumps(spec, default=str)], None)

    def run(self, *arguments: object, **options) -> Result:
        with self.start(*arguments, **options) as running:
            return running.wait()

    def python(self, code: str, **options) -> Result:
        return self.run("-IBc", code, entrypoint=["/opt/venv/bin/python"], **options)
