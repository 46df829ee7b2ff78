"""`watch` in the test's own process, with its rounds taken one by one so that no test depends on a clock."""

import logging
from pathlib import Path

from initializer import Settings
from initializer.commands.watch.loop import Watcher
from initializer.core.environment import Environment
from initializer.pipeline.setup import Job
from tests.support.command import tree

RECORD = ".initializer-watch"
OLD, NEW = {"a.txt": b"old", "b.txt": b"same"}, {"a.txt": b"new", "b.txt": b"same", "c.txt": b"added"}
# With this interval, no pause that follows a failure ends during a test. By default, every one ends at once.
PATIENT = {"interval": 3600}


class Sidecar:
    """Takes its first round at once. A second one on the same DEST is a restart."""

    def __init__(self, uri: object, dest: Path, env: dict[str, str] | None = None, **options: object) -> None:
        options = {"retry_seconds": 0.01, "interval": 1e-9, "settle": 0, **options}
        settings = Settings(**options)
        self.watcher = Watcher(
            Job.of([(str(uri), str(dest))], settings, Environment(env or {})), lambda _: None
        )
        self.rounds(1)

    def rounds(self, count: int) -> None:
        for _ in range(count):
            self.watcher.round()

    def metric(self, name: str, **labels: object) -> float:
        texts = {label: str(value) for label, value in labels.items()}
        return self.watcher.status.registry.get_sample_value(f"storage_initializer_{name}", texts) or 0

    @property
    def state(self) -> tuple[int, set[str]]:
        """The status of /ready, and the reasons that the metrics give."""
        (gauge,) = (one for one in self.watcher.status.registry.collect() if one.name.endswith("out_of_sync"))
        return self.watcher.status.readiness[0], {one.labels["reason"] for one in gauge.samples if one.value}


def model_in(dest: Path) -> dict[str, bytes]:
    """Every file but the manifest and the record. A backup that is left behind shows here."""
    return {path: content for path, content in tree(dest).items() if path != RECORD}


def triton_repository(**versions: bytes) -> dict[str, bytes]:
    files = {}
    for name, version in versions.items():
        files[f"{name}/config.pbtxt"] = b'backend: "python"\n'
        files[f"{name}/1/model.py"] = b"class TritonPythonModel: ...\n# " + version
    return files


def errors(caplog) -> list[str]:
    return [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
