"""The trust rules of a run: reads the options and the files that they name, and applies them to a model.

The checks themselves are in `initializer.policy`, which opens nothing. Each is imported only if it is on.
"""

import contextlib
import hashlib
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from initializer.core.environment import Environment, is_service_variable
from initializer.core.errors import BadConfig, Mismatch, NotFound
from initializer.core.log import abbreviate_list, log, parse_user_url
from initializer.core.manifest import Manifest
from initializer.core.paths import path_filter
from initializer.core.settings import GATE_VARIABLES, Settings, parse_option
from initializer.core.urls import Url
from initializer.fs.staging import StagedFile, StagedTree
from initializer.pipeline.wait import Waiter, is_weights
from initializer.policy.lockfile import Lockfile, is_checksum_list, parse_checksum_list, parse_lock
from initializer.sources import open_source
from initializer.sources.base import Context, Item
from initializer.sources.registry import explaining_address, standard_form
from initializer.transfer.remote_file import read_whole
from initializer.transfer.verification import Unverified

if TYPE_CHECKING:
    from initializer.policy.signers import TrustedSigners

JWE_SUFFIX = ".jwe"

# A signature and a lock file are read into memory, and take about 250 bytes for each file of the model.
MAX_SIGNATURE_BYTES = 32 * 2**20
_MAX_LOCK_BYTES = 256 * 2**20
_MAX_PEM_BYTES = 4 * 2**20
_MAX_CHECKSUM_LIST_BYTES = 16 * 2**20
# Files that were uploaded together are dated up to this far apart, in either order.
_MAX_DATE_SKEW_SECONDS = 1.0


class Rules(NamedTuple):
    """The rules on sources, pickles and signers, as one party has set them."""

    # What the names of their variables start with.
    prefix: str
    allow_sources: tuple[str, ...]
    pickles: str
    pickle_imports: tuple[str, ...]
    signature_key: str | None
    signature_ca: str | None


class Policy:
    """What a model must satisfy to be published.

    The constructor does no I/O, and is enough for `check_source` and `check_pickles`. Call `load`
    before anything else.
    """

    lock: Lockfile | None
    # Of each party that requires a signature. All of them must accept its signer.
    signers: "tuple[TrustedSigners, ...]"
    _signature: bytes | None
    # CONFIDENTIAL_ENABLED is true.
    decrypts: bool
    # A hash of the content of the lock file, the signature and the keys, whatever their names.
    fingerprint: str

    def __init__(self, settings: Settings, env: Environment) -> None:
        self._settings = settings
        # The cluster's rules, which no option loosens. A model must pass both these and the options.
        self.gate = _read_gate(env)
        own = Rules("STORAGE_", **{name: getattr(settings, name) for name in GATE_VARIABLES})
        self.rules = (self.gate, own)

    def load(self, context: Context, waiter: Waiter) -> None:
        """Read the keys, the signature and the lock file."""
        settings, digest = self._settings, hashlib.sha256()
        self.lock = self._signature = None

        def read(uri: str, what: str, max_bytes: int) -> bytes:
            data = waiter.until_found(lambda: read_uri(uri, what, max_bytes, context))
            digest.update(hashlib.sha256(data).digest())
            return data

        self.signers = tuple(_read_signers(r) for r in self.rules if r.signature_key or r.signature_ca)
        for signers in self.signers:
            digest.update(signers.as_pem())
        if settings.signature and not self.signers:
            raise BadConfig(
                "STORAGE_SIGNATURE is set, but there is nothing to check it against",
                "set STORAGE_SIGNATURE_KEY or STORAGE_SIGNATURE_CA.",
            )
        if settings.signature:
            try:
                self._signature = read(settings.signature, "the signature", MAX_SIGNATURE_BYTES)
            except NotFound as error:
                raise Mismatch(error.cause, error.fix) from None
        if settings.lock:
            name = str(parse_user_url(settings.lock))
            self.lock = parse_lock(read(settings.lock, "the lock", _MAX_LOCK_BYTES), name)
        self.decrypts = bool(context.env.flag("CONFIDENTIAL_ENABLED"))
        self.fingerprint = digest.hexdigest()

    @property
    def checks_pickles(self) -> bool:
        return any(rules.pickles != "allow" for rules in self.rules)

    @property
    def needs_hashes(self) -> bool:
        """Whether a rule can be checked only by hashing every file."""
        settings = self._settings
        return bool(self.lock or self.signers or settings.expect_digest or settings.require_checksum)

    def check_source(self, url: Url) -> None:
        """Raise UnsafeContent if a model may not come from this address."""
        for rules in self.rules:
            if rules.allow_sources:
                from initializer.policy.allowlist import require_allowed

                require_allowed(url, rules.allow_sources, f"{rules.prefix}ALLOW_SOURCES")

    def lock_for(self, source_count: int) -> Lockfile | None:
        """Return the lock file, after checking that it was written for this many sources."""
        if self.lock and len(self.lock.sources) != source_count:
            raise BadConfig(
                f"the lock is for {len(self.lock.sources)} sources, and the run has {source_count}",
                "give `storage-initializer lock` the same sources in the same order.",
            )
        return self.lock

    def check_required_checksums(self, named_files: Iterable[tuple[str, StagedFile]]) -> None:
        """Under --require-checksum, raise for a file that no checksum from the store has verified."""
        for name, file in named_files if self._settings.require_checksum else ():
            if file.unchecked:
                raise Unverified(name)

    def verify_signature(self, tree: StagedTree, skipped: Collection[str]) -> None:
        """Verify the signature, and remove the files that it ignores, so that no later step sees them."""
        if ignored := self.check_signature(tree, skipped):
            names = abbreviate_list(sorted(ignored))
            log.warning("not publishing what the signature does not vouch for: %s", names)
        for path in ignored:
            del tree.files[path]

    def check_signature(self, tree: StagedTree, skipped: Collection[str]) -> set[str]:
        """Raise Mismatch unless the files are signed as required. Return those that the signer ignored."""
        if not self.signers:
            return set()
        from initializer.policy.signature import verify_signature

        passes = path_filter(self._settings)
        return verify_signature(tree, self.signers, self._signature, lambda p: passes(p) and p not in skipped)

    def refuse_ciphertext(self, paths: Iterable[str]) -> None:
        """Raise BadConfig for an encrypted file. Only names are checked, as every plain run calls this."""
        path = next(filter(has_jwe_suffix, paths), None)
        if path and not self._settings.allow_broken:
            raise BadConfig(
                f"{path} is encrypted, and CONFIDENTIAL_ENABLED is not true",
                "set it and CONFIDENTIAL_RESOURCE_ID, or STORAGE_ALLOW_BROKEN=true to decrypt it elsewhere.",
            )

    def check_pickles(self, sizes: Mapping[str, int], open_file: Callable[[str], BinaryIO]) -> None:
        """Raise UnsafeContent for a pickle that the rules do not admit. `sizes` has each file by its path."""
        for mode, imports in dict.fromkeys((rules.pickles, rules.pickle_imports) for rules in self.rules):
            if mode != "allow":
                from initializer.policy.pickles import refuse_pickles

                refuse_pickles(sizes, open_file, mode, imports)

    def digest_error(self, new: Manifest, old: Manifest | None) -> Mismatch:
        """Return the error for a model that differs from --expect-digest. `old` is what DEST holds."""
        expected = self._settings.expect_digest
        other = (
            ""
            if new.source_digest in (None, new.digest)
            else f" and its source digest is {new.source_digest}"
        )
        cause = f"the model's digest is {new.digest}{other}, not {expected}"
        if old and old.has_digest(expected):
            before, after = ({(file.path, file.sha256) for file in one.files} for one in (old, new))
            cause += "; these files differ: " + abbreviate_list(sorted({path for path, _ in before ^ after}))
        else:
            cause += "; it holds " + abbreviate_list(f"{f.path} ({f.sha256[:12]})" for f in new.files)
        fix = "restore the model or update the digest; with --lock, each changed file is named."
        return Mismatch(cause, fix)


def has_jwe_suffix(path: str) -> bool:
    return path[-len(JWE_SUFFIX) :].lower() == JWE_SUFFIX and len(path.rpartition("/")[2]) > len(JWE_SUFFIX)


def _read_gate(env: Environment) -> Rules:
    """Read STORAGE_POLICY_*. An unknown one is an error, as whoever set it believes that it is enforced."""
    known = GATE_VARIABLES.values()
    for name in env:
        if name.upper().startswith("STORAGE_POLICY_") and name not in known and not is_service_variable(name):
            raise BadConfig(
                f"{name} is not a rule that this release can enforce",
                f"remove it, or use one of {', '.join(known)}.",
            )
    values = {option: parse_option(option, env.get(name), name) for option, name in GATE_VARIABLES.items()}
    return Rules("STORAGE_POLICY_", **values)


def read_uri(uri: str, what: str, max_bytes: int, context: Context) -> bytes:
    """Return the content of one small file in any store. `what` names it in errors."""
    url = standard_form(parse_user_url(uri), context.env)
    source = open_source(url, context)
    try:
        with explaining_address(url):
            snapshot = context.retry(source.snapshot)
        if not snapshot.single:
            raise BadConfig(f"{what} {source.uri} is a directory", "name one file.")
        return read_whole(source, snapshot.entries[0], context.retry, max_bytes)
    except NotFound as error:
        raise NotFound(f"cannot read {what}: {error.cause}", error.fix) from None
    finally:
        source.close()


def _read_signers(rules: Rules) -> "TrustedSigners":
    from initializer.policy.signers import TrustedSigners

    keys = _read_pem(f"{rules.prefix}SIGNATURE_KEY", rules.signature_key)
    roots = _read_pem(f"{rules.prefix}SIGNATURE_CA", rules.signature_ca)
    return TrustedSigners.from_pem(keys, roots, rules.prefix)


def _read_pem(variable: str, value: str | None) -> bytes | None:
    """Return the PEM text that an option gives, either directly or as a file's path."""
    if value is None or "-----BEGIN" in value:
        return value.encode(errors="replace") if value else None
    try:
        with open(value, "rb") as file:
            return file.read(_MAX_PEM_BYTES)
    except OSError as error:
        # The value is not shown: it may be a private key that lost its header.
        raise BadConfig(
            f"the file that {variable} names cannot be read ({error.strerror})",
            "mount a PEM file there, or set the variable to the PEM text itself.",
        ) from None


def checksum_lists(items: Iterable[Item]) -> list[Item]:
    """Return the items that are lists of SHA-256s, such as SHA256SUMS."""
    small = (i for i in items if (i.entry.size or 0) <= _MAX_CHECKSUM_LIST_BYTES and not i.packed)
    return [item for item in small if is_checksum_list(item.path)]


def check_checksum_lists(items: list[Item], objects: Mapping[str, StagedFile]) -> None:
    """Raise Mismatch for weights that differ from a list of SHA-256s in the model, and are no newer than it.

    Other differences only get a warning, as people edit a configuration or replace weights without
    renewing the list.
    """
    lists = checksum_lists(items)
    by_path = {item.path: item for item in items if lists and item.name in objects}
    for sums in lists:
        named = _read_checksum_list(objects[sums.name], posixpath.basename(sums.path))
        paths = {posixpath.join(posixpath.dirname(sums.path), path): sha for path, sha in named.items()}
        differing = [
            item
            for path, sha256 in paths.items()
            if (item := by_path.get(path)) and item is not sums and objects[item.name].sha256 != sha256
        ]
        if damaged := [item.path for item in differing if is_weights(item.path) and _no_newer(item, sums)]:
            raise Mismatch(
                f"the model differs from {sums.path}, which was written with it: {abbreviate_list(damaged)}",
                f"upload those files again or, if they are right, upload a new {sums.path}.",
            )
        if differing:
            log.warning("%s is out of date for %s", sums.path, abbreviate_list(i.path for i in differing))


def _read_checksum_list(file: StagedFile, name: str) -> dict[str, str]:
    with file.open() as stream, contextlib.suppress(ValueError):
        data = stream.read(_MAX_CHECKSUM_LIST_BYTES)
        if len(data.split()) == 1:  # NAME.sha256 often holds the bare checksum of NAME.
            data = data.strip() + b"  " + posixpath.splitext(name)[0].encode()
        return parse_checksum_list(data)
    return {}


def _no_newer(item: Item, sums: Item) -> bool:
    written, listed = (one.source.written_at(one.entry) for one in (item, sums))
    return written is not None and listed is not None and written < listed + _MAX_DATE_SKEW_SECONDS
