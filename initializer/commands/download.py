"""The download: prepares the model of each target, and then publishes them all."""

import time
from dataclasses import replace

from initializer.fs.files import CacheEmptied
from initializer.pipeline.outcome import Outcome
from initializer.pipeline.publishing import log_outcome, log_sources, publish_all, update_outer_manifests
from initializer.pipeline.setup import Job, open_run
from initializer.pipeline.steps import prepare


def download_all(job: Job) -> Outcome:
    """Fill every DEST of the job."""
    started, models = time.monotonic(), []
    try:
        with open_run(job) as run:
            for target in run.targets:
                log_sources(target)
                # Publishing needs neither the stored objects nor the listings, but it needs their memory.
                models.append((target, replace(prepare(run, target), objects=None)))
            for target in run.targets:
                for mapping in target.mappings:
                    mapping.forget_listing()
            publish_all(models)
    except CacheEmptied as error:
        return download_all(job.without_cache(error))
    for target, model in models:
        update_outer_manifests(target.path, model.manifest, job.settings)
        log_outcome(target.path, model.manifest, time.monotonic() - started, changed=bool(model.tree))
    return Outcome.of(run, {target.path: model.manifest for target, model in models}, started)
