"""Reads what the options demand of a model (a lock, a digest, a signature), for `trust` to check."""

import contextlib
import hashlib
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from initializer.core.environment import Environment, is_service_variable
from initializer.core.errors import BadConfig, Mismatch, NotFound
from initializer.core.filters import path_filter
from initializer.core.log import log, parse_user_url
from initializer.core.manifest import Manifest
from initializer.core.settings import Settings, checked
from initializer.core.text import abbreviate_list
from initializer.core.urls import Url
from initializer.fs.staging import StagedFile, StagedTree
from initializer.pipeline.uploads import is_weights
from initializer.pipeline.wait import Waiter
from initializer.policy.lockfile import is_checksum_list, parse_checksum_list
from initializer.sources import open_source
from initializer.sources.base import Context, Item
from initializer.transfer.remote_file import read_whole

# MERGED: Holds a model to the lists of SHA-256s that were uploaded with it.

_MAX_LIST_BYTES = 16 * 2**20
# Files of one upload are dated up to this far apart, in either order.
_SAME_MOMENT_SECONDS = 1.0


def lists_among(items: Iterable[Item]) -> list[Item]:
    small = (item for item in items if (item.entry.size or 0) <= _MAX_LIST_BYTES and not item.packed)
    return [item for item in small if is_checksum_list(item.path)]


def check(items: list[Item], objects: Mapping[str, StagedFile]) -> None:
    """Raise Mismatch for weights that differ from a list and are no newer than it.

    People edit a configuration or replace weights without renewing the list, so that is no sign of damage.
    """
    lists = lists_among(items)
    by_path = {item.path: item for item in items if lists and item.name in objects}
    for listing in lists:
        named = _read_list(objects[listing.name], posixpath.basename(listing.path))
        paths = {posixpath.join(posixpath.dirname(listing.path), path): sha for path, sha in named.items()}
        differing = [
            item
            for path, sha256 in paths.items()
            if (item := by_path.get(path)) and item is not listing and objects[item.name].sha256 != sha256
        ]
        if damaged := [item.path for item in differing if is_weights(item.path) and _no_newer(item, listing)]:
            raise Mismatch(
                f"the model differs from {listing.path}, which was written with it: {abbreviate_list(damaged)}",
                f"upload those files again or, if they are right, upload a new {listing.path}.",
            )
        if differing:
            log.warning(
                "%s is out of date for %s", listing.path, abbreviate_list(item.path for item in differing)
            )


def _read_list(file: StagedFile, name: str) -> dict[str, str]:
    with file.open() as stream, contextlib.suppress(ValueError):
        data = stream.read(_MAX_LIST_BYTES)
        if len(data.split()) == 1:  # NAME.sha256 often holds the bare checksum of NAME.
            data = data.strip() + b"  " + posixpath.splitext(name)[0].encode()
        return parse_checksum_list(data)
    return {}


def _no_newer(item: Item, listing: Item) -> bool:
    written, listed = (one.source.written_at(one.entry) for one in (item, listing))
    return written is not None and listed is not None and written < listed + _SAME_MOMENT_SECONDS


# MERGED: The security team's rules: those in the settings, and those of the cluster, which no setting loosens.


class _Rules(NamedTuple):
    # What the names of their variables start with.
    prefix: str
    allow_sources: tuple[str, ...]
    pickles: str
    pickle_imports: tuple[str, ...]


class Gate:
    """A model must pass both sets of rules."""

    def __init__(self, settings: Settings, env: Environment) -> None:
        variables = {name: f"STORAGE_POLICY_{name.upper()}" for name in _Rules._fields[1:]}
        _refuse_unknown_rules(env, variables.values())
        policy = (checked(name, env.get(variable), variable) for name, variable in variables.items())
        self.rules = (
            _Rules("STORAGE_POLICY_", *policy),
            _Rules("STORAGE_", settings.allow_sources, settings.pickles, settings.pickle_imports),
        )

    def check_source(self, url: Url) -> None:
        for rules in self.rules:
            if rules.allow_sources:
                from initializer.policy.allowlist import require_allowed

                require_allowed(url, rules.allow_sources, f"{rules.prefix}ALLOW_SOURCES")

    @property
    def checks_pickles(self) -> bool:
        return any(rules.pickles != "allow" for rules in self.rules)

    def check_pickles(self, tree: StagedTree) -> None:
        self.check_stored_pickles(tree.sizes(), tree.open)

    def check_stored_pickles(self, sizes: Mapping[str, int], open_file: Callable[[str], BinaryIO]) -> None:
        for mode, imports in dict.fromkeys((rules.pickles, rules.pickle_imports) for rules in self.rules):
            if mode != "allow":
                from initializer.policy.pickles import refuse_pickles

                refuse_pickles(sizes, open_file, mode, imports)


def _refuse_unknown_rules(env: Environment, known: Collection[str]) -> None:
    """Whoever set one believes that it is enforced."""
    for name in env:
        if name.upper().startswith("STORAGE_POLICY_") and name not in known and not is_service_variable(name):
            raise BadConfig(
                f"{name} is not a rule that this release can enforce",
                f"remove it, or use one of {', '.join(known)}.",
            )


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
