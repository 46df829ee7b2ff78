"""Tells, without asking the store, whether a model that is found in DEST is one that the options ask for."""

import contextlib
import hashlib
from functools import cached_property

from initializer.commands.watch.record import Record
from initializer.core.errors import InitializerError
from initializer.core.log import printable
from initializer.core.manifest import Manifest
from initializer.core.retry import Retry
from initializer.pipeline.job import Job
from initializer.sources import is_model_name, open_source
from initializer.sources.base import Context


class Expectations:
    def __init__(self, job: Job) -> None:
        self._job = job
        settings = job.settings
        pickles = [
            (rules.pickles, rules.pickle_imports) for rules in job.gate.rules if rules.pickles != "allow"
        ]
        options = (
            settings.lock,
            settings.signature_key,
            settings.signature_ca,
            settings.require_checksum,
            pickles,
        )
        # A hash of the trust options that a manifest does not show. None if there are none.
        self.checks = hashlib.sha256(ascii(options).encode()).hexdigest()[:32] if any(options) else None

    def objection_to(self, manifest: Manifest, record: Record) -> str | None:
        if not manifest.has_digest(expected := self._job.settings.expect_digest):
            return f"its digest is not {expected}"
        names = {(source.name or source.uri).rstrip("/") for source in manifest.sources}
        if printable(str(self._job.sources[0])).rstrip("/") not in names and self._source_name not in names:
            return f"it came from {' and '.join(sorted(names))}"
        if self.checks and not (record.checks == self.checks and manifest.digest in record.checked):
            return "it has not been checked against the trust options"
        return None

    @cached_property
    def _source_name(self) -> str:
        """SRC as its source spells it for the manifest. Nothing is listed or read."""
        job, retry = self._job, Retry(self._job.settings)
        url, context = job.sources[0], Context(job.env, job.settings, retry, scratch="/nonexistent")
        name = str(url)
        with contextlib.suppress(InitializerError), contextlib.ExitStack() as stack:
            stack.callback(retry.cancel)
            job.gate.check_source(url)
            if not is_model_name(url, context):
                name = stack.enter_context(contextlib.closing(open_source(url, context))).uri
        return printable(name).rstrip("/")
