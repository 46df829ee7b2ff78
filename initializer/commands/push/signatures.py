"""Makes a signature travel with its model, so that a pod needs only the key."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from initializer.core.errors import Mismatch
from initializer.core.log import log
from initializer.core.memory_file import memory_file
from initializer.core.paths import SIGNATURE
from initializer.core.settings import Settings
from initializer.fs.staging import StagedFile, StagedTree
from initializer.pipeline.checked import CheckedModel
from initializer.pipeline.policy import MAX_SIGNATURE_BYTES, Policy, read_uri
from initializer.pipeline.setup import Job
from initializer.pipeline.wait import Waiter
from initializer.sources.base import Context
from initializer.sources.target import ModelFile


def may_leave_out_files(settings: Settings) -> bool:
    return bool(settings.allow_patterns or settings.ignore_patterns or settings.only_needed)


def without_unverifiable(job: Job) -> Job:
    """Return the job for the checks. A signature with no key to check it against is only passed on."""
    return job if _has_key(job.settings) else replace(job, settings=replace(job.settings, signature=None))


@contextlib.contextmanager
def including_signature(
    files: Mapping[str, ModelFile], settings: Settings, checked: CheckedModel
) -> Iterator[Mapping[str, ModelFile]]:
    """Yield the files to release, with the one that --signature names as model.sig."""
    with contextlib.ExitStack() as stack:
        if settings.signature:
            from initializer.policy.signers import read_bundle

            data = read_uri(settings.signature, "the signature", MAX_SIGNATURE_BYTES, checked.context)
            sha256 = read_bundle(data).bundle_sha256
            stack.callback(os.close, descriptor := memory_file(SIGNATURE, data))
            signature = ModelFile(SIGNATURE, f"/proc/self/fd/{descriptor}", len(data), sha256)
            files = {**files, SIGNATURE: signature}
        is_partial = may_leave_out_files(settings) or any(one.skipped for one in checked.manifest.sources)
        if SIGNATURE in files and (is_partial or settings.signature):
            if _has_key(settings):
                _check_as_a_pod(files, settings, checked.context)
            else:
                log.warning(
                    "with no --signature-key, nothing shows that %s fits the released files", SIGNATURE
                )
        yield files


def _has_key(settings: Settings) -> bool:
    return bool(settings.signature_key or settings.signature_ca)


def _check_as_a_pod(files: Mapping[str, ModelFile], settings: Settings, context: Context) -> None:
    """Verify the release's own signature with no filters, which would excuse a missing file."""
    keys_only = Settings(signature_key=settings.signature_key, signature_ca=settings.signature_ca)
    policy = Policy(keys_only, context.env)
    policy.load(context, Waiter(context))
    tree = StagedTree({path: StagedFile(f.location, f.size, f.sha256, "none") for path, f in files.items()})
    try:
        policy.check_signature(tree, ())
    except Mismatch as error:
        raise Mismatch(
            f"no pod could verify this release: {error.cause}",
            "push all signed files and give the filters to the pods, or sign only the files to release.",
        ) from None
