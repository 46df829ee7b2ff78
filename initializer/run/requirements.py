"""What the options demand of a model: a lock, a digest, a signature."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from initializer.core.errors import BadConfig, Mismatch, NotFound
from initializer.core.manifest import Manifest
from initializer.core.text import some_of
from initializer.core.urls import Url
from initializer.run.waiting import Waiter
from initializer.sources import open_source
from initializer.sources.base import Context
from initializer.transfer.remote_file import read_whole
from initializer.volume.staged import StagedTree

if TYPE_CHECKING:
    from initializer.trust.lockfile import Lockfile

# Each is read into memory, and takes about 250 bytes for each file of the model.
_LARGEST_SIGNATURE = 32 * 2**20
_LARGEST_LOCK = 256 * 2**20


@dataclass(frozen=True)
class Requirements:
    context: Context
    lock: "Lockfile | None"
    signature: bytes | None
    # Changes with the content of the lock, the signature and the keys, whatever they are named.
    fingerprint: str

    @classmethod
    def load(cls, context: Context, waiter: Waiter) -> "Requirements":
        settings, digest = context.settings, hashlib.sha256()
        lock = signature = None

        def read(uri: str, what: str, limit: int) -> bytes:
            data = waiter.until_found(lambda: _read(uri, what, limit, context))
            digest.update(hashlib.sha256(data).digest())
            return data

        if settings.signature or settings.signature_key or settings.signature_ca:
            from initializer.trust.signature.verification import check_settings

            digest.update(check_settings(settings))
        if settings.signature:
            try:
                signature = read(settings.signature, "the signature", _LARGEST_SIGNATURE)
            except NotFound as error:
                raise Mismatch(error.cause, error.fix) from None
        if settings.lock:
            from initializer.trust.lockfile import parse_lock

            lock = parse_lock(read(settings.lock, "the lock", _LARGEST_LOCK), settings.lock)
        return cls(context, lock, signature, digest.hexdigest())

    def check_signature(self, tree: StagedTree) -> None:
        settings = self.context.settings
        if settings.signature_key or settings.signature_ca:
            from initializer.trust.signature.verification import verify_signature

            verify_signature(tree, settings, self.signature)

    def check_digest(self, new: Manifest, old: Manifest | None) -> None:
        expected = self.context.settings.expect_digest
        if expected in (None, new.digest):
            return
        cause = f"the model's digest is {new.digest}, not {expected}"
        if old and old.digest == expected:
            before, after = ({(file.path, file.sha256) for file in one.files} for one in (old, new))
            cause += "; these files differ: " + some_of(sorted({path for path, _ in before ^ after}))
        else:
            cause += "; it holds " + some_of(f"{file.path} ({file.sha256[:12]})" for file in new.files)
        raise Mismatch(
            cause, "restore the model or update the digest; with --lock, each changed file is named."
        )


def _read(uri: str, what: str, limit: int, context: Context) -> bytes:
    source = open_source(Url.typed(uri), context)
    try:
        snapshot = context.retry(source.snapshot)
        if not snapshot.single:
            raise BadConfig(f"{what} {source.uri} is a folder", "name one file.")
        return read_whole(source, snapshot.entries[0], context.retry, limit)
    except NotFound as error:
        raise NotFound(f"cannot read {what}: {error.cause}", error.fix) from None
    finally:
        source.close()
