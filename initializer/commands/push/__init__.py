"""`push`: makes a pod's checks on a model, and releases it under a name."""

from dataclasses import dataclass, replace

from initializer.commands.push import signatures
from initializer.commands.push.targets import open_target
from initializer.core import release
from initializer.core.environment import Environment
from initializer.core.errors import Corrupt, SourceChanged, UnsafeContent
from initializer.core.log import human_size, log
from initializer.core.manifest import model_digest
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.pipeline import steps
from initializer.pipeline.checked import open_checked
from initializer.pipeline.publishing import log_layout
from initializer.pipeline.setup import Job
from initializer.sources.target import Model, ModelFile, PushTarget
from initializer.transfer.progress import Progress
from initializer.transfer.verification import RELEASE_FIX


@dataclass(frozen=True, kw_only=True)
class Pushed:
    """The result of `push`, with the fields that --json prints."""

    # The release's own address, which never changes.
    uri: str
    source_digest: str
    # The name that now stands for it.
    target: str


def push(source: str, target_uri: str, settings: Settings, env: Environment) -> Pushed:
    """Release the model at `source`, or make it current again if it is one of the target's releases."""
    job = Job.of([(source, DEFAULT_DESTINATION)], settings, env)
    with open_target(target_uri, settings, env, writes=True) as target:
        digest = target.begin(job.sources[0])
        if digest and not _changes_files(job.settings):
            _check_in_store(job, digest)
            uri = target.roll_back(digest)
        else:
            uri, digest = _release(job, target)
    log.info("%s is now %s", target.uri, digest, extra={"digest": digest})
    return Pushed(uri=uri, source_digest=digest, target=target.uri)


def _changes_files(settings: Settings) -> bool:
    """Return whether these options may turn a release into another one."""
    return bool(settings.signature or settings.lock or settings.unpack) or signatures.may_leave_out_files(
        settings
    )


def _check_in_store(job: Job, digest: str) -> None:
    """Check an earlier release, reading no more of it than the checks need."""
    from initializer.commands.preview import inspect

    if job.settings.expect_digest == digest:  # The target holds the release to that itself.
        job = replace(job, settings=replace(job.settings, expect_digest=None))
    try:
        layout = inspect(job)
    except SourceChanged as change:  # A release never changes, so it has been damaged.
        raise Corrupt(f"a release differs from its lock: {change.cause}", RELEASE_FIX) from None
    if error := steps.layout_error(layout):
        raise error
    log_layout(layout, with_changes=False)


def _release(job: Job, target: PushTarget) -> tuple[str, str]:
    """Return the new release's URI and its source digest."""
    with open_checked(signatures.without_unverifiable(job)) as checked:
        log_layout(checked.manifest.layout, with_changes=False)
        files = {path: ModelFile(path, *file) for path, file in checked.files.items()}
        if release.POINTER in files:
            raise UnsafeContent(
                f"a model's file cannot be named {release.POINTER}",
                "remove it from the model, or from the archive that holds it.",
            )
        with signatures.including_signature(files, job.settings, checked) as signed:
            digest = model_digest({path: file.sha256 for path, file in signed.items()})
            model = Model(digest, [signed[path] for path in sorted(signed)], checked.directories)
            size = sum(file.size for file in model.files)
            log.info("releasing %s (files: %d, %s) to %s", digest, len(signed), human_size(size), target.uri)
            progress = Progress(size)
            with progress.reporting():
                return target.release(model, progress.advance), digest
