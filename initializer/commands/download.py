"""The download, for the command and for programs."""

import os
import time
from collections.abc import Mapping

from initializer.core import paths
from initializer.core.environment import Environment
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.run import pipeline
from initializer.run.report import log_outcome
from initializer.run.setup import Pairs, open_run


def download(
    src: str | os.PathLike[str],
    dest: str | os.PathLike[str] = DEFAULT_DESTINATION,
    settings: Settings | None = None,
    env: Mapping[str, str] | None = None,
) -> Manifest:
    """Put one verified version of `src` in the folder `dest`, or raise an InitializerError.

    `env` holds endpoints and credentials, and defaults to the process's variables. `settings`
    defaults to the STORAGE_* variables in `env`.
    """
    variables = Environment(env)
    pair = (os.fspath(src), os.fspath(dest))
    return deliver([pair], settings or Settings.from_environment(variables), variables)[0]


def deliver(pairs: Pairs, settings: Settings, env: Environment) -> list[Manifest]:
    """Return one manifest for each root, in the order of their paths."""
    started, prepared = time.monotonic(), []
    with open_run(pairs, settings, env) as run:
        for root in run.roots:
            for selection in root.selections:
                log.info("fetching %s to %s", selection.source.uri, paths.join(root.path, selection.folder))
            prepared.append((root, pipeline.prepare(run, root)))
        pipeline.publish_all(prepared)
    manifests = []
    for root, outcome in prepared:
        assert outcome.manifest
        log_outcome(root.path, outcome.manifest, time.monotonic() - started, changed=bool(outcome.tree))
        manifests.append(outcome.manifest)
    return manifests
