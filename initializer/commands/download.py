"""The download, for the command and for programs."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace

from initializer.core.environment import Environment
from initializer.core.manifest import Manifest
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.pipeline import nesting, steps
from initializer.pipeline.job import Job
from initializer.pipeline.publishing import log_outcome, log_sources, publish_all
from initializer.pipeline.setup import open_run


def download(
    src: str | os.PathLike[str],
    dest: str | os.PathLike[str] = DEFAULT_DESTINATION,
    settings: Settings | None = None,
    env: Mapping[str, str] | None = None,
) -> Manifest:
    """Put one verified version of `src` in the directory `dest`, or raise an InitializerError.

    `env` holds endpoints and credentials, and defaults to the process's variables. `settings`
    defaults to the STORAGE_* variables in `env`.
    """
    variables = Environment(env)
    pair = (os.fspath(src), os.fspath(dest))
    (manifest,) = deliver(
        Job.of([pair], settings or Settings.from_environment(variables), variables)
    ).values()
    return manifest


def deliver(job: Job) -> dict[str, Manifest]:
    """Return each root's manifest by its path, with the server's own model first."""
    return job.carry_out(_deliver)


def _deliver(job: Job) -> dict[str, Manifest]:
    started, prepared = time.monotonic(), []
    with open_run(job) as run:
        for root in run.roots:
            log_sources(root)
            prepared.append((root, replace(steps.prepare(run, root), objects=None)))
        for root in run.roots:
            for selection in root.selections:
                selection.forget_listing()
        publish_all(prepared)
    manifests = {}
    for root, outcome in prepared:
        assert outcome.manifest
        nesting.amend_outer(root.mount, outcome.manifest, job.settings)
        log_outcome(root.mount, outcome.manifest, time.monotonic() - started, changed=bool(outcome.tree))
        manifests[root.mount] = outcome.manifest
    return manifests
