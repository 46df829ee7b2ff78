"""Reads what the options demand of a model (a lock, a digest, a signature), for `trust` to check."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from initializer.core.errors import BadConfig, Mismatch, NotFound
from initializer.core.filters import path_filter
from initializer.core.log import parse_user_url
from initializer.core.manifest import Manifest
from initializer.core.settings import Settings
from initializer.core.text import abbreviate_list
from initializer.fs.staging import StagedTree
from initializer.pipeline.wait import Waiter
from initializer.sources import open_source
from initializer.sources.base import Context
from initializer.transfer.remote_file import read_whole

if TYPE_CHECKING:
    from initializer.policy.lockfile import Lockfile
    from initializer.policy.signature.signers import TrustedSigners

# Each is read into memory, and takes about 250 bytes for each file of the model.
_MAX_SIGNATURE = 32 * 2**20
_MAX_LOCK = 256 * 2**20
_MAX_PEM = 4 * 2**20


@dataclass(frozen=True)
class Requirements:
    settings: Settings
    lock: "Lockfile | None"
    signers: "TrustedSigners | None"
    signature: bytes | None
    encrypted: bool
    # Changes with the content of the lock, the signature and the keys, whatever they are named.
    fingerprint: str

    @classmethod
    def load(cls, context: Context, waiter: Waiter) -> "Requirements":
        settings, digest = context.settings, hashlib.sha256()
        lock = signers = signature = None

        def read(uri: str, what: str, limit: int) -> bytes:
            data = waiter.until_found(lambda: _read(uri, what, limit, context))
            digest.update(hashlib.sha256(data).digest())
            return data

        if settings.signature_key or settings.signature_ca:
            from initializer.policy.signature.signers import TrustedSigners

            signers = TrustedSigners.from_pem(
                _read_pem("STORAGE_SIGNATURE_KEY", settings.signature_key),
                _read_pem("STORAGE_SIGNATURE_CA", settings.signature_ca),
            )
            digest.update(signers.as_pem())
        elif settings.signature:
            raise BadConfig(
                "STORAGE_SIGNATURE is set, but there is nothing to check it against",
                "set STORAGE_SIGNATURE_KEY or STORAGE_SIGNATURE_CA.",
            )
        if settings.signature:
            try:
                signature = read(settings.signature, "the signature", _MAX_SIGNATURE)
            except NotFound as error:
                raise Mismatch(error.cause, error.fix) from None
        if settings.lock:
            from initializer.policy.lockfile import parse_lock

            lock = parse_lock(read(settings.lock, "the lock", _MAX_LOCK), str(parse_user_url(settings.lock)))
        encrypted = bool(context.env.flag("CONFIDENTIAL_ENABLED"))
        return cls(settings, lock, signers, signature, encrypted, digest.hexdigest())

    def lock_for(self, sources: int) -> "Lockfile | None":
        if self.lock and len(self.lock.sources) != sources:
            raise BadConfig(
                f"the lock is for {len(self.lock.sources)} sources, and the run has {sources}",
                "give `storage-initializer lock` the same sources in the same order.",
            )
        return self.lock

    def keep_signed(self, tree: StagedTree, skipped: Collection[str]) -> None:
        """Check the signature, and take what it leaves out from the tree before any later step sees it."""
        if self.signers:
            from initializer.policy.signature.verification import verify_signature

            passes = path_filter(self.settings)
            for path in verify_signature(
                tree, self.signers, self.signature, lambda p: passes(p) and p not in skipped
            ):
                del tree.files[path]

    def check_digest(self, new: Manifest, old: Manifest | None) -> None:
        expected = self.settings.expect_digest
        if expected in (None, new.digest):
            return
        cause = f"the model's digest is {new.digest}, not {expected}"
        if old and old.digest == expected:
            before, after = ({(file.path, file.sha256) for file in one.files} for one in (old, new))
            cause += "; these files differ: " + abbreviate_list(sorted({path for path, _ in before ^ after}))
        else:
            cause += "; it holds " + abbreviate_list(
                f"{file.path} ({file.sha256[:12]})" for file in new.files
            )
        raise Mismatch(
            cause, "restore the model or update the digest; with --lock, each changed file is named."
        )


def _read(uri: str, what: str, limit: int, context: Context) -> bytes:
    source = open_source(parse_user_url(uri), context)
    try:
        snapshot = context.retry(source.snapshot)
        if not snapshot.single:
            raise BadConfig(f"{what} {source.uri} is a directory", "name one file.")
        return read_whole(source, snapshot.entries[0], context.retry, limit)
    except NotFound as error:
        raise NotFound(f"cannot read {what}: {error.cause}", error.fix) from None
    finally:
        source.close()


def _read_pem(variable: str, value: str | None) -> bytes | None:
    if value is None or "-----BEGIN" in value:
        return value.encode(errors="replace") if value else None
    try:
        with open(value, "rb") as file:
            return file.read(_MAX_PEM)
    except OSError as error:
        # The value is not shown: it may be a private key that lost its header.
        raise BadConfig(
            f"the file that {variable} names cannot be read ({error.strerror})",
            "mount a PEM file there, or set the variable to the PEM text itself.",
        ) from None
